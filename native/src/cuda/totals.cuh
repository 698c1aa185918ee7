// The totals of a reduction on CUDA, which threads reach by atomic instructions.
#pragma once

#include "cuda/launch.cuh"
#include "ops/reduction.h"

namespace onnx_ops {

using Count = unsigned long long;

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
    } else if constexpr (count == 2 && sizeof(T) == 4) {
      atomicAdd(reinterpret_cast<float2*>(totals), bits_as<float2>(pack));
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

// After the terms for one row have been handed over.
__device__ inline void count_terms(const Reduction& r, Count* counts, int64_t row, int64_t count) {
  if (counts && (r.is_mean || !counts[row])) atomicAdd(counts + row, static_cast<Count>(count));
}

template <class T>
struct Begin {
  Reduction r;
  Count* counts;

  __device__ void operator()(int64_t element) const {
    with_operator(r.op, [&](auto by) {
      constexpr Operator op = decltype(by)::kOp;
      static_cast<T*>(r.result)[element] =
          r.start == Start::kOnto ? with_winning_nan<op>(static_cast<const T*>(r.initial)[element]) : identity<op, T>();
    });
    if (counts && element < r.length) counts[element] = 0;
  }
};

template <class T>
struct Finish {
  Reduction r;
  const Count* counts;

  __device__ void operator()(int64_t element) const {
    const Count count = counts[element / r.width];
    T& total = static_cast<T*>(r.result)[element];
    if (!count || r.is_mean) total = r.finished(total, count, element);
  }
};

}  // namespace onnx_ops
