// RepeatRows, as docs/reference/custom-ops.md specifies it: what both devices share.
#pragma once

#include "ort/runtime.h"

namespace onnx_ops {

// One run of a node. Its shapes have been checked, but not its bounds.
struct Repeats {
  explicit Repeats(Context& context) {
    const Input total(context, 0), given_bounds(context, 1), given_rows(context, 2);
    REQUIRE(total.shape == std::vector<int64_t>{1}, "the length must be one number, in a vector");
    length = *static_cast<const int64_t*>(total.data);
    width = row_width(given_rows.shape);
    REQUIRE(width >= 0, "the rows must have an axis");
    REQUIRE(length >= 0, "a count is negative");
    row_count = given_rows.shape[0];
    REQUIRE(given_bounds.shape.size() == 1 && given_bounds.shape[0] - 1 == row_count,
            "there must be one more bound than there are rows");
    bounds = static_cast<const int64_t*>(given_bounds.data);
    rows = given_rows.data;
    is_wide = has_wide_elements(given_rows.type);
    std::vector<int64_t> shape = given_rows.shape;
    shape[0] = length;
    result = Output(context, shape).data;
  }

  const int64_t* bounds;
  const void* rows;
  void* result;
  int64_t row_count, length, width;
  bool is_wide;
};

void repeat_on_cpu(const Repeats& repeats, Context& context);
void repeat_on_cuda(const Repeats& repeats, Context& context);

}  // namespace onnx_ops
