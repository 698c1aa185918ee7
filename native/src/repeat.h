// RepeatRows, as docs/kernels.md specifies it: what both devices share.
#pragma once

#include "runtime.h"

namespace onnx_ops {

// One run of a node. Its shapes have been checked, but not its edges.
struct Repeats {
  explicit Repeats(Ort::KernelContext context) {
    const Input total(context, 0), given_edges(context, 1), given_rows(context, 2);
    require(total.shape == std::vector<int64_t>{1}, "the length must be one number, in a vector");
    length = *static_cast<const int64_t*>(total.data), width = row_width(given_rows.shape);
    require(length >= 0, "a count is negative");
    row_count = given_rows.shape[0];
    require(given_edges.shape.size() == 1 && given_edges.shape[0] - 1 == row_count,
            "there must be one more edge than there are rows");
    edges = static_cast<const int64_t*>(given_edges.data), rows = given_rows.data;
    is_wide = has_wide_elements(given_rows.type);
    std::vector<int64_t> shape = given_rows.shape;
    shape[0] = length;
    result = context.GetOutput(0, shape).GetTensorMutableRawData();
  }

  const int64_t* edges;
  const void* rows;
  void* result;
  int64_t row_count, length, width;
  bool is_wide;
};

void repeat_on_cpu(const Repeats& repeats, Ort::KernelContext context);
void repeat_on_cuda(const Repeats& repeats, Ort::KernelContext context);

}  // namespace onnx_ops
