// Handing a thread's totals over to a result, by atomic instructions.
#pragma once

#include "ops/reduction.h"

namespace onnx_ops {

#if __CUDA_ARCH__ >= 900
#define ONNX_OPS_ADD_AT_ONCE(totals, pack, Vector) atomicAdd(reinterpret_cast<Vector*>(totals), bits_as<Vector>(pack))
#else
#define ONNX_OPS_ADD_AT_ONCE(totals, pack, Vector) add_one_by_one(totals, pack)
#endif

// clang-format off
ALSO_AS_TEXT(kAtomicsText,
using Count = unsigned long long;

template <class T, int count>
struct alignas(count * sizeof(T)) Pack {
  T values[count];
};

template <class T>
struct Integers {
  using Signed = int;
  using Unsigned = unsigned;
};

template <>
struct Integers<double> {
  using Signed = long long;
  using Unsigned = unsigned long long;
};

// Extremes are taken on a float's bits, with no loop that NaN could spin. This NaN's bits win every comparison.
template <Operator op, class T>
__device__ T with_winning_nan(T x) {
  if (op == Operator::kSum || x == x) return x;
  return bits_as<T>(~typename Integers<T>::Unsigned(0) >> (op == Operator::kMax));
}

template <Operator op, class T>
__device__ void raise_or_lower(T* total, T value) {
  using Signed = typename Integers<T>::Signed;
  using Bits = typename Integers<T>::Unsigned;
  const auto bits = bits_as<Signed>(with_winning_nan<op>(value));
  auto* const rising = reinterpret_cast<Signed*>(total);
  auto* const falling = reinterpret_cast<Bits*>(total);  // the bits of negative floats order in reverse
  if (bits >= 0) {
    op == Operator::kMax ? atomicMax(rising, bits) : atomicMin(rising, bits);
  } else {
    op == Operator::kMax ? atomicMin(falling, Bits(bits)) : atomicMax(falling, Bits(bits));
  }
}

template <class T, int count>
__device__ void add_one_by_one(T* totals, const Pack<T, count>& pack) {
  for (int at = 0; at < count; ++at) atomicAdd(totals + at, pack.values[at]);
}

template <Operator op, class T, int count>
__device__ void hand_over(T* totals, const Pack<T, count>& pack) {
  if constexpr (op != Operator::kSum) {
    // Most terms lose, and a look costs far less than an atomic. An extreme only advances, so a stale look is safe.
    const auto seen = *reinterpret_cast<const Pack<T, count>*>(totals);
    for (int at = 0; at < count; ++at) {
      const T value = pack.values[at];
      const bool loses = op == Operator::kMax ? value <= seen.values[at] : value >= seen.values[at];
      if (!loses) raise_or_lower<op>(totals + at, value);
    }
  } else if constexpr (count == 4 && sizeof(T) == 4) {
    ONNX_OPS_ADD_AT_ONCE(totals, pack, float4);
  } else if constexpr (count == 2 && sizeof(T) == 4) {
    ONNX_OPS_ADD_AT_ONCE(totals, pack, float2);
  } else {
    add_one_by_one(totals, pack);
  }
}
)
// clang-format on

}  // namespace onnx_ops
