// Join, as docs/kernels.md specifies it. Either input is seen as lines, which alternate in the result.
#pragma once

#include <algorithm>

#include "runtime.h"

namespace onnx_ops {

struct Parts {
  Parts(Ort::KernelContext context, bool along_last) {
    const Input given_front(context, 0), given_back(context, 1);
    std::vector<int64_t> shape = given_front.shape;
    require(!shape.empty() && shape.size() == given_back.shape.size(), "the inputs must have the same rank, from 1");
    const size_t axis = along_last ? shape.size() - 1 : 0;
    shape[axis] = given_back.shape[axis];
    require(shape == given_back.shape, "the inputs must agree in their other axes");
    require(!__builtin_add_overflow(shape[axis], given_front.shape[axis], &shape[axis]), "the shape is invalid");
    Ort::UnownedValue output = context.GetOutput(0, shape);
    front = given_front.data, back = given_back.data, result = output.GetTensorMutableRawData();
    is_wide = has_wide_elements(given_front.type);
    if (const int64_t elements = output.GetTensorTypeAndShapeInfo().GetElementCount()) {
      width = along_last ? shape[axis] : elements, lines = elements / width;
      front_width = width / shape[axis] * given_front.shape[axis];
    }
  }

  const void *front, *back;
  void* result;
  int64_t lines = 0, width = 0, front_width = 0;
  bool is_wide;
};

inline void join_on_cpu(const Parts& p, Ort::KernelContext) {
  const int64_t size = p.is_wide ? 8 : 4, front = p.front_width * size, back = p.width * size - front;
  for (int64_t line = 0; line < p.lines; ++line) {
    char* const result = static_cast<char*>(p.result) + line * (front + back);
    std::copy_n(static_cast<const char*>(p.front) + line * front, front, result);
    std::copy_n(static_cast<const char*>(p.back) + line * back, back, result + front);
  }
}

void join_on_cuda(const Parts& parts, Ort::KernelContext context);

}  // namespace onnx_ops
