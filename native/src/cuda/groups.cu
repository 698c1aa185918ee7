// ReduceGroups on CUDA. A thread reduces a few columns of the first terms of one group, and writes their totals.
// A second launch shares out the further terms of long groups, and hands those over by atomic instructions.
#include "cuda/terms.cuh"

namespace onnx_ops {
namespace {

constexpr int64_t kShare = 64;  // the most terms for one thread

template <Operator op, class T, class Row, int columns>
struct Groups {
  Problem p;

  __device__ int64_t packs() const { return p.width / columns; }

  // Bad bounds are kept within the terms.
  __device__ int64_t bound(int64_t group) const { return min(max(p.keys[group], int64_t(0)), p.terms); }

  __device__ T* totals_of(int64_t group, int64_t column) const {
    return static_cast<T*>(p.result) + group * p.width + column;
  }

  // What the terms from `first` up to `last` contribute to a group of `count`.
  __device__ Pack<T, columns> reduced(int64_t first, int64_t last, int64_t column, int64_t count) const {
    Pack<T, columns> total;
    for (T& value : total.values) {
      value = identity<op, T>();
    }
    for (; first < last; first += kTermsAtOnce) {
      const Terms<T, Row, columns> terms(p, first, last, column);
#pragma unroll
      for (int member = 0; member < kTermsAtOnce; ++member) {
        for (int at = 0; terms.has(member) && at < columns; ++at) {
          total.values[at] = combined<op>(total.values[at], terms.value(member, at));
        }
      }
    }
    for (T& value : total.values) {
      value = p.is_mean && count > 0 ? value / static_cast<T>(count) : with_winning_nan<op>(value);
    }
    return total;
  }
};

template <Operator op, class T, class Row, int columns>
struct FirstTerms : Groups<op, T, Row, columns> {
  __device__ void operator()(int64_t number) const {
    const int64_t group = number / this->packs(), column = number % this->packs() * columns;
    const int64_t start = this->bound(group), end = this->bound(group + 1);
    *reinterpret_cast<Pack<T, columns>*>(this->totals_of(group, column)) =
        this->reduced(start, min(end, start + kShare), column, end - start);
  }
};

// Of the groups that meet a share, only the one that it starts in can have further terms there.
template <Operator op, class T, class Row, int columns>
struct FurtherTerms : Groups<op, T, Row, columns> {
  __device__ void operator()(int64_t number) const {
    const int64_t share = number / this->packs() * kShare, column = number % this->packs() * columns;
    const int64_t group = this->p.group_of(share), start = this->bound(group), end = this->bound(group + 1);
    const int64_t first = max(share, start + kShare), last = min(share + kShare, end);
    if (first < last) {
      hand_over<op>(this->totals_of(group, column), this->reduced(first, last, column, end - start));
    }
  }
};

template <Operator op, class T, class Row>
struct Reducer {
  static void run(const Problem& p, Context& context) {
    has_whole_packs<T>(p) ? run_with<kColumnsInAPack<T>>(p, context) : run_with<1>(p, context);
  }

  template <int columns>
  static void run_with(const Problem& p, Context& context) {
    const int64_t packs = p.width / columns, shares = p.terms > kShare ? divided_up(p.terms, kShare) : 0;
    launch(context, p.length * packs, FirstTerms<op, T, Row, columns>{{p}});
    launch(context, shares * packs, FurtherTerms<op, T, Row, columns>{{p}});
  }
};

}  // namespace

void reduce_groups_on_cuda(const Problem& problem, Context& context) {
  if (!problem.is_empty()) {
    run_as<Reducer>(problem, context);
  }
}

}  // namespace onnx_ops
