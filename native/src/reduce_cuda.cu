// ReduceRows and ReduceGroups on CUDA. A thread takes a few columns of a few neighbouring terms, reduces those that
// share a destination, and hands each total over by an atomic instruction. A term with a bad index is left out.
#include "launch.cuh"
#include "reduce.h"

namespace onnx_ops {
namespace {

constexpr int64_t kRun = 8;  // terms for each thread

template <class T, int count>
struct alignas(count * sizeof(T)) Pack {
  T values[count];
};

template <class T>
using Signed = std::conditional_t<sizeof(T) == 4, int, long long>;

// Extremes are taken on a float's bits, with no loop that NaN could spin. This NaN's bits win every comparison.
template <Operator op, class T>
__device__ T with_winning_nan(T x) {
  if (op == Operator::kSum || x == x) return x;
  return bits_as<T>(~std::make_unsigned_t<Signed<T>>(0) >> (op == Operator::kMax));
}

template <Operator op, class T>
__device__ void raise_or_lower(T* total, T value) {
  using Bits = std::make_unsigned_t<Signed<T>>;
  const auto bits = bits_as<Signed<T>>(with_winning_nan<op>(value));
  auto* const rising = reinterpret_cast<Signed<T>*>(total);
  auto* const falling = reinterpret_cast<Bits*>(total);  // the bits of negative floats order in reverse
  if (bits >= 0) {
    op == Operator::kMax ? atomicMax(rising, bits) : atomicMin(rising, bits);
  } else {
    op == Operator::kMax ? atomicMin(falling, Bits(bits)) : atomicMax(falling, Bits(bits));
  }
}

template <Operator op, class T, int count>
__device__ void hand_over(T* totals, const Pack<T, count>& pack) {
  if constexpr (op == Operator::kSum) {
#if __CUDA_ARCH__ >= 900
    if constexpr (count == 4) {
      atomicAdd(reinterpret_cast<float4*>(totals), bits_as<float4>(pack));
    } else
#endif
      for (int at = 0; at < count; ++at) atomicAdd(totals + at, pack.values[at]);
  } else {
    // Most terms lose, and a look costs far less than an atomic. An extreme only advances, so a stale look is safe.
    const auto seen = *reinterpret_cast<const Pack<T, count>*>(totals);
    for (int at = 0; at < count; ++at) {
      const T value = pack.values[at];
      const bool loses = op == Operator::kMax ? value <= seen.values[at] : value >= seen.values[at];
      if (!loses) raise_or_lower<op>(totals + at, value);
    }
  }
}

template <Operator op, class T>
struct Begin {
  Problem p;
  unsigned long long* counts;

  __device__ void operator()(int64_t element) const {
    static_cast<T*>(p.result)[element] =
        p.start == Start::kOnto ? with_winning_nan<op>(static_cast<const T*>(p.initial)[element]) : identity<op, T>();
    if (counts && element < p.length) counts[element] = 0;
  }
};

template <Operator op, class T, class Row, int columns>
struct Accumulate {
  Problem p;
  unsigned long long* counts;

  __device__ void operator()(int64_t number) const {
    const int64_t packs = p.width / columns, first = number / packs * kRun, column = number % packs * columns;
    const int64_t head = column / (p.width / p.heads), head_step = p.heads == p.width;
    Pack<T, columns> total;
    int64_t held = -1, count = 0, group = p.has_groups() ? p.group_of(first) : 0;
    auto release = [&] {
      if (!count) return;
      hand_over<op>(static_cast<T*>(p.result) + held * p.width + column, total);
      if (!counts || column) return;
      if (p.is_mean || !counts[held]) atomicAdd(counts + held, static_cast<unsigned long long>(count));
    };
    for (int64_t term = first; term < first + kRun && term < p.terms; ++term) {
      if (p.has_groups() && p.keys[group + 1] <= term) group = p.group_of(term);
      const int64_t destination = !p.has_groups() ? from_front(p.keys[term], p.length)
                                  : p.keys[group] <= term && term < p.keys[group + 1] ? group
                                                                                      : -1;
      const int64_t source = from_front(p.source(term), p.row_count);
      if (destination < 0 || source < 0) continue;
      if (destination != held) release(), held = destination, count = 0;
      const auto row =
          *reinterpret_cast<const Pack<Row, columns>*>(static_cast<const Row*>(p.rows) + source * p.width + column);
      for (int at = 0; at < columns; ++at) {
        T value = row.values[at];
        if (p.is_scaled) value *= static_cast<const T*>(p.scale)[term * p.scale_step + head + at * head_step];
        total.values[at] = count ? combined<op>(total.values[at], value) : value;
      }
      ++count;
    }
    release();
  }
};

template <class T>
struct Finish {
  Problem p;
  const unsigned long long* counts;

  __device__ void operator()(int64_t element) const {
    T& total = static_cast<T*>(p.result)[element];
    total = p.finished(total, counts[element / p.width], element);
  }
};

template <Operator op, class T, class Row>
struct Reducer {
  static void run(const Problem& p, Context& context) {
    Scratch<unsigned long long> counts(context, p.device, p.needs_counts() ? p.length : 0);
    launch(context, p.length * p.width, Begin<op, T>{p, counts.data()});

    constexpr int kColumns = 16 / sizeof(T);
    const int64_t runs = divided_up(p.terms, kRun);
    const bool is_aligned = (reinterpret_cast<uintptr_t>(p.rows) | reinterpret_cast<uintptr_t>(p.result)) % 16 == 0;
    if (is_aligned && (p.heads == p.width ? p.width : p.width / p.heads) % kColumns == 0) {
      launch(context, runs * (p.width / kColumns), Accumulate<op, T, Row, kColumns>{p, counts.data()});
    } else {
      launch(context, runs * p.width, Accumulate<op, T, Row, 1>{p, counts.data()});
    }
    if (p.needs_counts()) launch(context, p.length * p.width, Finish<T>{p, counts.data()});
  }
};

}  // namespace

void reduce_on_cuda(const Problem& problem, Context& context) {
  if (!problem.is_empty()) run_as<Reducer>(problem, context);
}

}  // namespace onnx_ops
