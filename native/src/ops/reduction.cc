#include "ops/reduction.h"

namespace onnx_ops {

std::vector<NamedManner> manners() {
  std::vector<NamedManner> all;
  auto add = [&](const char* reduction, Operator op, bool is_mean) {
    all.push_back({reduction, "_zeros", {op, Start::kZeros, is_mean}});
    all.push_back({reduction, "_onto", {op, Start::kOnto, is_mean}});
    all.push_back({reduction, "_over", {op, Start::kOver, is_mean}});
    all.push_back({reduction, "", {op, Start::kIdentity, is_mean}});
  };
  add("sum", Operator::kSum, false);
  add("mean", Operator::kSum, true);
  add("amax", Operator::kMax, false);
  add("amin", Operator::kMin, false);
  return all;
}

void read_indices(Context& context, size_t position, Indices* indices, int64_t* count) {
  const Input input(context, position);
  REQUIRE(input.shape.size() == 1, "indices must be 1-d");
  REQUIRE(input.type == kInt32 || input.type == kInt64, "indices must be int32 or int64");
  *indices = {input.data, input.type == kInt64};
  *count = input.shape[0];
}

}  // namespace onnx_ops
