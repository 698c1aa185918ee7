// Within, as docs/reference/custom-ops.md specifies it: what both devices share.
#pragma once

#include "ort/runtime.h"

namespace onnx_ops {

// One run of a node. The numbers are `parts` stretches of `length`.
struct Within {
  Within(Context& context, bool must_ascend) : must_ascend(must_ascend) {
    const Input given_limits(context, 0), given(context, 1);
    REQUIRE(given_limits.shape.size() == 1, "the limits must be 1-d");
    parts = given_limits.shape[0] - 1;
    const bool has_a_row_for_each = parts > 1 && !given.shape.empty() && given.shape[0] == parts;
    REQUIRE(parts == 1 || has_a_row_for_each, "there must be one lower limit, or one for each row");
    lows = static_cast<const int64_t*>(given_limits.data);
    high = lows[parts];
    numbers = given.data;
    type = given.type;
    for (size_t axis = parts > 1; axis < given.shape.size(); ++axis) {
      length *= given.shape[axis];
    }
    result = static_cast<bool*>(Output(context, {1}).data);
  }

  // Calls `visit` with a pointer to the numbers.
  template <class Visit>
  void with_numbers(Visit visit) const {
    type == kInt64 ? visit(static_cast<const int64_t*>(numbers)) : visit(static_cast<const int32_t*>(numbers));
  }

  bool must_ascend;
  const int64_t* lows;  // on the host
  int64_t high, parts, length = 1;
  const void* numbers;
  Type type;
  bool* result;
};

void within_on_cpu(const Within& within, Context& context);
void within_on_cuda(const Within& within, Context& context);

}  // namespace onnx_ops
