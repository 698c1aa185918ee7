// CumSum, as docs/reference/custom-ops.md specifies it: what both devices share.
#pragma once

#include <type_traits>

#include "ort/runtime.h"

namespace onnx_ops {

// Floats are added up as doubles, as PyTorch does on a CPU. Integers wrap around.
template <class T>
using RunningTotal = std::conditional_t<std::is_floating_point_v<T>, double, uint64_t>;

// One run of a node.
struct Scan {
  explicit Scan(Context& context) {
    const Input given(context, 0);
    REQUIRE(given.shape.size() == 2, "the terms must be 2-d");
    terms = given.data;
    type = given.type;
    lines = given.shape[0];
    length = given.shape[1];
    const Output output(context, given.shape);
    result = output.data;
    device = output.device;
  }

  const void* terms;
  Type type;
  int64_t lines, length;
  void* result;
  const OrtMemoryInfo* device;
};

void scan_on_cpu(const Scan& scan, Context& context);
void scan_on_cuda(const Scan& scan, Context& context);

}  // namespace onnx_ops
