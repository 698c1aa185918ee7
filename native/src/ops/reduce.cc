// Reading and checking the inputs of ReduceRows and ReduceGroups.
#include "ops/reduce.h"

namespace onnx_ops {

Problem::Problem(Context& context, const Traits& traits)
    : Reduction{traits.manner}, type(traits.type), is_gathered(traits.is_gathered), is_scaled(traits.is_scaled) {
  const Input first(context, 0);
  std::vector<int64_t> shape = first.shape;
  if (start == Start::kOnto || start == Start::kOver) {
    initial = first.data;
  } else {
    REQUIRE(shape.size() == 1, "the shape must be 1-d");
    shape.assign(static_cast<const int64_t*>(first.data), static_cast<const int64_t*>(first.data) + first.shape[0]);
  }
  REQUIRE(!shape.empty(), "the result must have an axis");
  width = row_width(shape);
  length = shape[0];
  REQUIRE(width >= 0, "the shape is invalid");

  read_rows(context);
  if (is_scaled) {
    read_scale(context);
  }
  read_keys(context);
  if (context.has_failed()) {
    return;
  }
  const Output output(context, shape);
  result = output.data;
  device = output.device;
}

void Problem::read_rows(Context& context) {
  const Input given(context, 2);
  REQUIRE(row_width(given.shape) == width, "the rows must have an axis, and be as wide as the result's");
  REQUIRE(given.type == type || (given.type == kHalf && type == kFloat), "the rows have the wrong type");
  rows = given.data;
  rows_type = given.type;
  row_count = given.shape[0];
  if (is_gathered) {
    read_indices(context, 3, &sources, &source_count);
  }
  REQUIRE(row_count || !source_count, "a source is out of data bounds, as there are no rows");
  terms = is_gathered ? source_count : row_count;
  source_step = terms != 1;
}

void Problem::read_scale(Context& context) {
  const Input given(context, 3 + is_gathered);
  REQUIRE(given.shape.size() == 2, "the scale must be 2-d");
  const int64_t count = scale_rows = given.shape[0];
  scale = given.data;
  heads = given.shape[1];
  scale_step = count == 1 ? 0 : heads;
  REQUIRE(heads ? width % heads == 0 : !width, "the scale's width must divide that of the rows");
  REQUIRE(count == terms || count == 1 || terms == 1, "the scale must have one row, or one for each term");
  terms = count == 1 ? terms : count;
}

void Problem::read_keys(Context& context) {
  int64_t count = 0;
  read_indices(context, 1, &keys, &count);
  if (has_groups()) {
    REQUIRE(count - 1 == length, "there must be one more bound than the result has rows");
    return;
  }
  REQUIRE(terms == count || terms == 1, "there must be one term, or one for each destination");
  terms = count;
  REQUIRE(length || !terms, "a destination is out of data bounds, as the result has no rows");
}

}  // namespace onnx_ops
