// The CPU's loops over the functions that take a series.

// This is how GCC is told to honour `multiply_add`. A file with it must not add a product in any sum, which would then
// vary by processor.
#ifndef __clang__
#pragma GCC optimize("fp-contract=fast")
#else
#pragma clang diagnostic ignored "-Wpass-failed"  // erf of a double is a call, of which no vectors can be made
#endif

#include "cpu/tile.h"
#include "cpu/vectors.h"

namespace onnx_ops {

namespace {

template <class T>
bool has_a_large_angle(const T* angles, int64_t count) {
  int found = 0;
  with_widest_vectors([=, &found]() INLINED {
    int large = 0;
#pragma omp simd reduction(| : large)
    for (int64_t at = 0; at < count; ++at)
      large |= magnitude(angles[at]) > kLargestAngle;
    found = large;
  });
  return found;
}

}  // namespace

// Each step of such a function waits for the one before. So several vectors go through it side by side.
template <class T>
void apply_series(Function function, const T* source, T* filled, int64_t count) {
  if ((function == Function::sin || function == Function::cos) && has_a_large_angle(source, count)) {
    for (int64_t at = 0; at < count; ++at) {
      const double angle = source[at];
      filled[at] = function == Function::sin ? sine(angle) : cosine(angle);
    }
    return;
  }
  const int64_t padded = divided_up(count, kSlack<T>) * kSlack<T>;
  with_formula(function, [&](auto formula) {
    using F = decltype(formula);
    if constexpr (F::kIsLong) {
      with_widest_vectors([=]() INLINED {
        SIDE_BY_SIDE
        for (int64_t at = 0; at < padded; ++at) {
          filled[at] = F::of(source[at], T(), T());
        }
      });
    }
  });
}

template void apply_series(Function, const float*, float*, int64_t);
template void apply_series(Function, const double*, double*, int64_t);

}  // namespace onnx_ops
