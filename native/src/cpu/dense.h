// The CPU's loops that may use fused multiply-add. Each fills the `width` elements that its instruction has for each
// edge.
#pragma once

#include "cpu/tile.h"

namespace onnx_ops {

// A matrix with fewer than `kLanes` columns must be in a register, as its rows are overrun.
template <class T>
void multiply(const Instruction& step, Rows<T> rows, const T* const* matrices, bool is_shared, T* filled,
              int64_t edges);

template <class T>
void sample(const Instruction& step, Rows<T> points, Positions maps, T* filled, int64_t edges);

}  // namespace onnx_ops
