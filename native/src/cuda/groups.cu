// ReduceGroups on CUDA. A thread reduces a few columns of the first terms of one group, and writes their totals.
// If it meets a long group, a second launch shares out the further terms and hands them over by atomic instructions.
#include <atomic>

#include "cuda/terms.cuh"

namespace onnx_ops {
namespace {

constexpr int64_t kShare = 64;  // the most terms for one thread

template <Operator op, class T, class Row, int columns>
struct Groups {
  Problem p;
  // The one is written to the other if a group is long. A stale mark only wastes a little time, so none is cleared.
  uint64_t mark;
  uint64_t* marked;

  __device__ bool has_long_groups() const { return *marked == mark; }
  __device__ int64_t packs() const { return p.width / columns; }

  // Bad bounds are kept within the terms.
  __device__ int64_t bound(int64_t group) const { return min(max(p.keys[group], int64_t(0)), p.terms); }

  __device__ T* totals_of(int64_t group, int64_t column) const {
    return static_cast<T*>(p.result) + group * p.width + column;
  }

  __device__ Pack<T, columns> reduced(int64_t first, int64_t last, int64_t column) const {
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
    return total;
  }
};

template <Operator op, class T, class Row, int columns>
struct FirstTerms : Groups<op, T, Row, columns> {
  __device__ void operator()(int64_t number) const {
    const int64_t group = number / this->packs(), column = number % this->packs() * columns;
    const int64_t start = this->bound(group), end = this->bound(group + 1);
    const bool is_long = end - start > kShare, divides = this->p.is_mean && start < end && !is_long;
    Pack<T, columns> total = this->reduced(start, min(end, start + kShare), column);
    for (T& value : total.values) {
      value = divides ? value / static_cast<T>(end - start) : with_winning_nan<op>(value);
    }
    *reinterpret_cast<Pack<T, columns>*>(this->totals_of(group, column)) = total;
    if (is_long) {
      *this->marked = this->mark;
    }
  }
};

// Of the groups that meet a share, only the one that it starts in can have further terms there.
template <Operator op, class T, class Row, int columns>
struct FurtherTerms : Groups<op, T, Row, columns> {
  __device__ void operator()(int64_t number) const {
    if (!this->has_long_groups()) {
      return;
    }
    const int64_t share = number / this->packs() * kShare, column = number % this->packs() * columns;
    const int64_t group = this->p.group_of(share), start = this->bound(group), end = this->bound(group + 1);
    const int64_t first = max(share, start + kShare), last = min(share + kShare, end);
    if (first < last) {
      hand_over<op>(this->totals_of(group, column), this->reduced(first, last, column));
    }
  }
};

// The first share that starts in a long group divides its totals.
template <Operator op, class T, class Row, int columns>
struct LongMeans : Groups<op, T, Row, columns> {
  __device__ void operator()(int64_t number) const {
    if (!this->has_long_groups()) {
      return;
    }
    const int64_t share = number / this->packs() * kShare, column = number % this->packs() * columns;
    const int64_t group = this->p.group_of(share), start = this->bound(group), count = this->bound(group + 1) - start;
    const bool is_first_in_group = start <= share && share < start + kShare;
    for (int at = 0; is_first_in_group && count > kShare && at < columns; ++at) {
      this->totals_of(group, column)[at] /= static_cast<T>(count);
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
    static std::atomic<uint64_t> runs = 1;
    const Scratch<uint64_t> marked(context, p.device, 1);
    const Groups<op, T, Row, columns> groups = {p, runs++, marked.data()};
    launch(context, p.length * packs, FirstTerms<op, T, Row, columns>{groups});
    launch(context, shares * packs, FurtherTerms<op, T, Row, columns>{groups});
    if constexpr (op == Operator::kSum) {
      launch(context, p.is_mean * shares * packs, LongMeans<op, T, Row, columns>{groups});
    }
  }
};

}  // namespace

void reduce_groups_on_cuda(const Problem& problem, Context& context) {
  if (!problem.is_empty()) {
    run_as<Reducer>(problem, context);
  }
}

}  // namespace onnx_ops
