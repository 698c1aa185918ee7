// Compiling a program as its session starts, from the shapes that the model declares.
#include <algorithm>

#include "cuda/program.cuh"
#include "program/plan.h"

namespace onnx_ops {
namespace {

constexpr int64_t kManyRows = 1 << 20;  // in place of a dynamic number. A kernel serves any

struct Declaration {
  Type type = kAny;
  std::vector<int64_t> shape;  // with a negative number for each dynamic size
};

template <class Count, class Describe>
std::vector<Declaration> declarations(Context& context, const OrtKernelInfo* node, Count count_of, Describe describe) {
  size_t count = 0;
  context.succeeds(count_of(node, &count));
  std::vector<Declaration> found(count);
  for (size_t position = 0; position < count; ++position) {
    OrtTypeInfo* info = nullptr;
    const OrtTensorTypeAndShapeInfo* tensor = nullptr;
    size_t rank = 0;
    if (!context.succeeds(describe(node, position, &info))) {
      break;
    }
    if (context.succeeds(ort::CastTypeInfoToTensorInfo(info, &tensor)) && tensor) {
      context.succeeds(ort::GetTensorElementType(tensor, &found[position].type));
      context.succeeds(ort::GetDimensionsCount(tensor, &rank));
      found[position].shape.resize(rank);
      context.succeeds(ort::GetDimensions(tensor, found[position].shape.data(), rank));
    }
    ort::ReleaseTypeInfo(info);
  }
  return found;
}

// A row of a dynamic width stays negative, which the call then rejects.
void declare(Context& context, Value& value, const Declaration& declared, size_t rank, size_t skipped_axes = 0) {
  REQUIRE(declared.shape.size() == rank, "the rank is not declared");
  value.type = declared.type;
  value.extent.rank = rank - skipped_axes;
  std::copy(declared.shape.begin() + skipped_axes, declared.shape.end(), value.extent.sizes);
  value.extent.sizes[0] = value.extent.count() < 0 ? kManyRows : value.extent.count();
}

void declare_sources(Context& context, const std::vector<Step>& steps, const OrtKernelInfo* node,
                     std::vector<Value>& values) {
  const auto inputs = declarations(context, node, ort::KernelInfo_GetInputCount, ort::KernelInfo_GetInputTypeInfo);
  const auto outputs = declarations(context, node, ort::KernelInfo_GetOutputCount, ort::KernelInfo_GetOutputTypeInfo);
  size_t input = 1;
  size_t output = 0;
  for (size_t number = 0; number < steps.size(); ++number) {
    const Step& step = steps[number];
    const bool is_given = step.verb == Verb::kInput || step.is_index();
    REQUIRE(input + is_given <= inputs.size() && output + step.is_result() <= outputs.size(), "the node is malformed");
    if (step.verb == Verb::kInput) {
      declare(context, values[number], inputs[input], step.numbers[0]);
    } else if (step.is_index()) {
      const bool is_a_row = step.verb == Verb::kIndex && step.number_count;
      declare(context, values[number], inputs[input], 1 + (is_a_row || step.verb == Verb::kIndices), is_a_row);
    } else if (step.verb == Verb::kReduce && steps[step.operands[0]].verb == Verb::kShape) {
      Value& start = values[step.operands[0]];
      declare(context, start, {kAny, outputs[output].shape}, steps[step.operands[0]].numbers[0]);
    }
    input += is_given;
    output += step.is_result();
  }
}

}  // namespace

// Whatever stands in the way leaves the compiling, or the error, to the first run.
void compile_ahead(const Program& program, Type type, const OrtKernelInfo* node) {
  Context context(nullptr);
  std::vector<Value> values(program.steps.size());
  declare_sources(context, program.steps, node, values);
  if (!context.has_failed()) {
    const Call call(context, program, type, std::move(values));
    for (const std::vector<int>& results : context.has_failed() ? std::vector<std::vector<int>>() : by_edges(call)) {
      compile_if_it_pays(call, {results});
    }
  }
  ort::ReleaseStatus(context.failure());
}

}  // namespace onnx_ops
