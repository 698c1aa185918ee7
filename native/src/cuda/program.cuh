// The two ways to run an EdgeProgram on CUDA. In both, a bad source reads zeros, and a term with a bad destination is
// left out.
#pragma once

#include "cuda/atomics.cuh"
#include "program/call.h"

namespace onnx_ops {

// Some results of a call, which have equally many edges. The totals of its reductions have been begun.
struct Pass {
  std::vector<int> results;    // their steps
  std::vector<Count*> counts;  // for each, if it needs them
};

// It returns false, and does nothing, if the pass is not worth compiling or cannot be compiled.
bool run_compiled(const Call& call, const Pass& pass, Context& context);

// Likewise, but it only compiles. The call needs no data.
void compile_if_it_pays(const Call& call, const Pass& pass);

void interpret(const Call& call, const Pass& pass, Context& context);

}  // namespace onnx_ops
