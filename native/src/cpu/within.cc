// Within on the CPU.
#include "ops/within.h"

#include <algorithm>

#include "cpu/vectors.h"

namespace onnx_ops {
namespace {

template <class T>
bool are_between(const T* numbers, int64_t count, int64_t low, int64_t high) {
  int64_t strays = 0;
  with_widest_vectors([=, &strays]() INLINED {
    int64_t found = 0;
#pragma omp simd reduction(+ : found)
    for (int64_t at = 0; at < count; ++at) {
      found += (numbers[at] < low) | (numbers[at] > high);
    }
    strays = found;
  });
  return !strays;
}

}  // namespace

void within_on_cpu(const Within& p, Context&) {
  *p.result = true;
  p.with_numbers([&](const auto* numbers) {
    for (int64_t part = 0; part < p.parts; ++part) {
      *p.result &= are_between(numbers + part * p.length, p.length, p.lows[part], p.high);
    }
    *p.result &= !p.must_ascend || std::is_sorted(numbers, numbers + p.parts * p.length);
  });
}

}  // namespace onnx_ops
