// Reading and checking the inputs of ReduceRows and ReduceGroups.
#include "reduce.h"

namespace onnx_ops {
namespace {

Indices indices(const Input& input) {
  require(input.shape.size() == 1, "indices must be 1-d");
  require(input.type == kInt32 || input.type == kInt64, "indices must be int32 or int64");
  return {input.data, input.type == kInt64};
}

}  // namespace

Problem::Problem(Ort::KernelContext context, const Traits& traits) : Traits(traits) {
  const Input first(context, 0), given_keys(context, 1), given_rows(context, 2);
  std::vector<int64_t> shape = first.shape;
  if (start == Start::kOnto || start == Start::kOver) {
    initial = first.data;
  } else {
    require(shape.size() == 1, "the shape must be 1-d");
    shape.assign(static_cast<const int64_t*>(first.data), static_cast<const int64_t*>(first.data) + first.shape[0]);
  }
  width = row_width(shape), length = shape[0];
  require(length >= 0, "the shape is invalid");

  require(row_width(given_rows.shape) == width, "the rows must be as wide as the result's");
  require(given_rows.type == type || (given_rows.type == kHalf && type == kFloat), "the rows have the wrong type");
  rows = given_rows.data, rows_type = given_rows.type, terms = row_count = given_rows.shape[0];
  if (is_gathered) {
    const Input given(context, 3);
    sources = indices(given), terms = given.shape[0];
  }
  source_step = terms != 1;

  if (is_scaled) {
    const Input given(context, 3 + is_gathered);
    require(given.shape.size() == 2, "the scale must be 2-d");
    const int64_t count = given.shape[0];
    scale = given.data, heads = given.shape[1], scale_step = count == 1 ? 0 : heads;
    require(heads ? width % heads == 0 : !width, "the scale's width must divide that of the rows");
    require(count == terms || count == 1 || terms == 1, "the scale must have one row, or one for each term");
    terms = count == 1 ? terms : count;
  }

  keys = indices(given_keys);
  if (has_groups()) {
    require(given_keys.shape[0] - 1 == length, "there must be one more edge than the result has rows");
  } else {
    require(terms == given_keys.shape[0] || terms == 1, "there must be one term, or one for each target");
    terms = given_keys.shape[0];
    require(length || !terms || !width, "a target is out of data bounds, as the result has no rows");
  }

  Ort::UnownedValue output = context.GetOutput(0, shape);
  result = output.GetTensorMutableRawData(), device = output.GetTensorMemoryInfo();
}

}  // namespace onnx_ops
