// Join, as docs/reference/custom-ops.md specifies it. Either input is seen as lines, which alternate in the result.
#pragma once

#include <algorithm>

#include "ort/runtime.h"

namespace onnx_ops {

struct Parts {
  Parts(Context& context, bool along_last) {
    const Input given_front(context, 0), given_back(context, 1);
    std::vector<int64_t> shape = given_front.shape;
    REQUIRE(!shape.empty() && shape.size() == given_back.shape.size(), "the inputs must have the same rank, from 1");
    const size_t axis = along_last ? shape.size() - 1 : 0;
    shape[axis] = given_back.shape[axis];
    REQUIRE(shape == given_back.shape, "the inputs must agree in their other axes");
    REQUIRE(!__builtin_add_overflow(shape[axis], given_front.shape[axis], &shape[axis]), "the shape is invalid");
    front = given_front.data;
    back = given_back.data;
    result = Output(context, shape).data;
    is_wide = has_wide_elements(given_front.type);
    if (context.has_failed()) {
      return;
    }
    if (const int64_t elements = shape[0] * row_width(shape)) {
      width = along_last ? shape[axis] : elements;
      lines = elements / width;
      front_width = width / shape[axis] * given_front.shape[axis];
    }
  }

  const void *front, *back;
  void* result;
  int64_t lines = 0, width = 0, front_width = 0;
  bool is_wide;
};

inline void join_on_cpu(const Parts& p, Context&) {
  const int64_t size = p.is_wide ? 8 : 4, front = p.front_width * size, back = p.width * size - front;
  for (int64_t line = 0; line < p.lines; ++line) {
    char* const result = static_cast<char*>(p.result) + line * (front + back);
    std::copy_n(static_cast<const char*>(p.front) + line * front, front, result);
    std::copy_n(static_cast<const char*>(p.back) + line * back, back, result + front);
  }
}

void join_on_cuda(const Parts& parts, Context& context);

}  // namespace onnx_ops
