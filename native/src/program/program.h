// The program of an EdgeProgram node, as docs/reference/custom-ops.md specifies it. It is read and checked once, on
// loading.
#pragma once

#include "ops/reduction.h"
#include "program/functions.h"

namespace onnx_ops {

// A node's name says which format its program has, so a library is never given a step that it does not know.
constexpr int kOldestFormat = 2, kNewestFormat = 3;
constexpr int kProgramNames = 64;  // for each type and format
constexpr int kMostSteps = 128, kMostResults = 8, kMostAxes = 5, kLongestText = 1 << 14;

enum class Verb {
  kInput,
  kIndex,
  kIndices,
  kShape,
  kGather,
  kSample,
  kReshape,
  kExpand,
  kTranspose,
  kSlice,
  kJoin,
  kFold,  // a reduction along an axis of a row
  kMatMul,
  kApply,
  kStore,
  kReduce,
};

struct Step {
  Verb verb;
  Function function;  // of kApply
  Manner manner;      // of kReduce. A kFold has only its operator.
  int operand_count = 0, number_count = 0;
  int operands[3];  // earlier steps
  int64_t numbers[kMostAxes];

  bool is_index() const { return verb == Verb::kIndex || verb == Verb::kIndices; }
  bool is_source() const { return verb == Verb::kInput || is_index() || verb == Verb::kShape; }
  bool is_result() const { return verb == Verb::kStore || verb == Verb::kReduce; }
};

struct Program {
  // Returns what is wrong with the text, or null. `steps.size()` then is the number of the step at fault.
  const char* read(const char* text, size_t length, int format);

  std::vector<Step> steps;
};

}  // namespace onnx_ops
