// The totals of a reduction on CUDA, which threads reach by atomic instructions.
#pragma once

#include "cuda/atomics.cuh"
#include "cuda/launch.cuh"
#include "ops/reduction.h"

namespace onnx_ops {

// After the terms for one row have been handed over.
__device__ inline void count_terms(const Reduction& r, Count* counts, int64_t row, int64_t count) {
  if (counts && (r.is_mean || !counts[row])) {
    atomicAdd(counts + row, static_cast<Count>(count));
  }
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
    if (counts && element < r.length) {
      counts[element] = 0;
    }
  }
};

template <class T>
void begin(Context& context, const Reduction& r, Count* counts) {
  if (r.op != Operator::kSum || r.start == Start::kOnto || counts) {
    return launch(context, r.length * r.width, Begin<T>{r, counts});
  }
  if (r.is_empty() || context.has_failed()) {
    return;
  }
  check(context, cudaMemsetAsync(r.result, 0, r.length * r.width * sizeof(T), stream_of(context)));
}

template <class T>
struct Finish {
  Reduction r;
  const Count* counts;

  __device__ void operator()(int64_t element) const {
    const Count count = counts[element / r.width];
    T& total = static_cast<T*>(r.result)[element];
    if (!count || r.is_mean) {
      total = r.finished(total, count, element);
    }
  }
};

}  // namespace onnx_ops
