// ReduceGroups on CUDA, in three stages. A thread reduces a few columns of the first terms of one group, and writes
// their totals. The further terms of long groups are then shared out, and handed over by atomic instructions. Last,
// their means are divided.
#include "cuda/terms.cuh"

namespace onnx_ops {
namespace {

constexpr int64_t kShare = 64;  // the most terms for one thread
constexpr int kBlockThreads = 256;

// Each stage takes the number of a group or a share, times the packs of columns in a row, plus the number of a pack.
template <Operator op, class T, class Row, int columns>
struct Groups {
  Problem p;

  ON_BOTH int64_t packs() const { return p.width / columns; }

  // Bad bounds are kept within the terms.
  __device__ int64_t bound(int64_t group) const { return min(max(p.keys[group], int64_t(0)), p.terms); }

  // It returns whether the group is long.
  __device__ bool reduce_first_terms(int64_t number) const {
    const int64_t group = number / packs(), column = number % packs() * columns;
    const int64_t start = bound(group), end = bound(group + 1);
    const bool is_long = end - start > kShare, divides = p.is_mean && start < end && !is_long;
    Pack<T, columns> total = reduced(start, min(end, start + kShare), column);
    for (T& value : total.values) {
      value = divides ? value / static_cast<T>(end - start) : with_winning_nan<op>(value);
    }
    *reinterpret_cast<Pack<T, columns>*>(totals_of(group, column)) = total;
    return is_long;
  }

  // Of the groups that meet a share, only the one that it starts in can have further terms there.
  __device__ void reduce_further_terms(int64_t number, int64_t first_group, int64_t end_group) const {
    const int64_t share = number / packs() * kShare, column = number % packs() * columns, group = p.group_of(share);
    const int64_t first = max(share, bound(group) + kShare), last = min(share + kShare, bound(group + 1));
    if (first < last && first_group <= group && group < end_group) {
      hand_over<op>(totals_of(group, column), reduced(first, last, column));
    }
  }

  __device__ void divide_if_long(int64_t number) const {
    const int64_t group = number / packs(), column = number % packs() * columns;
    const int64_t count = bound(group + 1) - bound(group);
    volatile T* const totals = totals_of(group, column);  // as the atomic instructions went past the cache
    for (int at = 0; p.is_mean && count > kShare && at < columns; ++at) {
      totals[at] = totals[at] / static_cast<T>(count);
    }
  }

 private:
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

template <class Groups, int stage>
struct Stage {
  Groups groups;

  __device__ void operator()(int64_t number) const {
    if constexpr (stage == 0) {
      groups.reduce_first_terms(number);
    } else if constexpr (stage == 1) {
      groups.reduce_further_terms(number, 0, groups.p.length);
    } else {
      groups.divide_if_long(number);
    }
  }
};

// Where groups are short on average, a block takes all stages for its own. That spares two launches.
template <class Groups>
__global__ void __launch_bounds__(kBlockThreads, 3)
    in_one_launch(const __grid_constant__ Groups groups, int64_t groups_in_a_block) {
  const int64_t first_group = blockIdx.x * groups_in_a_block;
  const int64_t end_group = min(first_group + groups_in_a_block, groups.p.length);
  auto each_pack = [&](int64_t first, int64_t end, auto visit) {
    for (int64_t number = first * groups.packs() + threadIdx.x; number < end * groups.packs(); number += blockDim.x) {
      visit(number);
    }
  };
  bool has_long = false;
  each_pack(first_group, end_group, [&](int64_t at) { has_long |= groups.reduce_first_terms(at); });
  if (!__syncthreads_or(has_long)) {
    return;
  }
  each_pack(groups.bound(first_group) / kShare, divided_up(groups.bound(end_group), kShare),
            [&](int64_t at) { groups.reduce_further_terms(at, first_group, end_group); });
  __syncthreads();
  each_pack(first_group, end_group, [&](int64_t at) { groups.divide_if_long(at); });
}

template <Operator op, class T, class Row>
struct Reducer {
  static void run(const Problem& p, Context& context) {
    has_whole_packs<T>(p) ? run_with<kColumnsInAPack<T>>(p, context) : run_with<1>(p, context);
  }

  template <int columns>
  static void run_with(const Problem& p, Context& context) {
    using Own = Groups<op, T, Row, columns>;
    const Own groups = {p};
    const int64_t packs = groups.packs();
    if (p.terms <= kShare * p.length && packs <= kBlockThreads) {
      const int64_t in_a_block = kBlockThreads / packs;
      in_one_launch<<<divided_up(p.length, in_a_block), kBlockThreads, 0, stream_of(context)>>>(groups, in_a_block);
      return check(context, cudaGetLastError());
    }
    launch(context, p.length * packs, Stage<Own, 0>{groups});
    launch(context, divided_up(p.terms, kShare) * packs, Stage<Own, 1>{groups});
    launch(context, p.is_mean * p.length * packs, Stage<Own, 2>{groups});
  }
};

}  // namespace

void reduce_groups_on_cuda(const Problem& problem, Context& context) {
  if (!problem.is_empty()) {
    run_as<Reducer>(problem, context);
  }
}

}  // namespace onnx_ops
