// The program of an EdgeProgram node, as docs/reference/custom-ops.md specifies it. It is read and checked once, on
// loading.
#pragma once

#include "program/functions.h"
#include "ops/reduction.h"

namespace onnx_ops {

constexpr int kProgramNames = 64;  // for each type
constexpr int kMostSteps = 128, kMostResults = 8, kMostAxes = 5, kLongestText = 1 << 14;

enum class Verb { kInput, kIndex, kShape, kGather, kReshape, kExpand, kSlice, kJoin, kSum, kApply, kStore, kReduce };

struct Step {
  Verb verb;
  Function function;  // of kApply
  Manner manner;      // of kReduce
  int operand_count = 0, number_count = 0;
  int operands[3];  // earlier steps
  int64_t numbers[kMostAxes];

  bool is_source() const { return verb == Verb::kInput || verb == Verb::kIndex || verb == Verb::kShape; }
  bool is_result() const { return verb == Verb::kStore || verb == Verb::kReduce; }
};

struct Program {
  // Returns what is wrong with the text, or null. `steps.size()` then is the number of the step at fault.
  const char* read(const char* text, size_t length);

  std::vector<Step> steps;
};

}  // namespace onnx_ops
