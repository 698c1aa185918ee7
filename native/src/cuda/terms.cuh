// Reading the terms of ReduceRows and ReduceGroups on CUDA.
#pragma once

#include "cuda/atomics.cuh"
#include "cuda/launch.cuh"
#include "ops/reduce.h"

namespace onnx_ops {

constexpr int kTermsAtOnce = 8;

template <class T>
constexpr int kColumnsInAPack = 16 / sizeof(T);

// Whether a thread can take that many columns with one instruction, and they share a head or each have their own.
template <class T>
bool has_whole_packs(const Problem& p) {
  const bool is_aligned = (reinterpret_cast<uintptr_t>(p.rows) | reinterpret_cast<uintptr_t>(p.result)) % 16 == 0;
  return is_aligned && (p.heads == p.width ? p.width : p.width / p.heads) % kColumnsInAPack<T> == 0;
}

// A few columns of neighbouring terms. All their rows are asked for first, so that their ways through memory overlap.
template <class T, class Row, int columns>
class Terms {
 public:
  __device__ Terms(const Problem& p, int64_t first, int64_t last, int64_t column)
      : scale_step_(p.scale_step), head_step_(p.heads == p.width) {
    if (p.is_scaled) {
      scale_ = static_cast<const T*>(p.scale) + first * p.scale_step + column / (p.width / p.heads);
    }
    int64_t sources[kTermsAtOnce];  // No load is conditional, as a branch would make each wait for the one before.
#pragma unroll
    for (int member = 0; member < kTermsAtOnce; ++member) {
      sources[member] = min(first + member, last - 1) * p.source_step;
    }
    if (p.is_gathered && p.sources.is_wide) {
      look_up(static_cast<const int64_t*>(p.sources.data), sources);
    } else if (p.is_gathered) {
      look_up(static_cast<const int32_t*>(p.sources.data), sources);
    }
#pragma unroll
    for (int member = 0; member < kTermsAtOnce; ++member) {
      const int64_t source = from_front(sources[member], p.row_count);
      has_row_[member] = source >= 0 && first + member < last;
      const Row* const row = static_cast<const Row*>(p.rows) + max(source, int64_t(0)) * p.width + column;
      rows_[member] = *reinterpret_cast<const Pack<Row, columns>*>(row);
    }
  }

  // A term with a bad source is left out.
  __device__ bool has(int member) const { return has_row_[member]; }

  __device__ T value(int member, int at) const {
    const T unscaled = rows_[member].values[at];
    return scale_ ? unscaled * scale_[member * scale_step_ + at * head_step_] : unscaled;
  }

 private:
  template <class Index>
  __device__ static void look_up(const Index* indices, int64_t* places) {
#pragma unroll
    for (int member = 0; member < kTermsAtOnce; ++member) {
      places[member] = indices[places[member]];
    }
  }

  Pack<Row, columns> rows_[kTermsAtOnce];
  bool has_row_[kTermsAtOnce];
  const T* scale_ = nullptr;
  const int64_t scale_step_, head_step_;
};

}  // namespace onnx_ops
