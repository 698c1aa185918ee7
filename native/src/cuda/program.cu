// EdgeProgram on CUDA: beginning and finishing its reductions, around the pass over its edges.
#include "cuda/program.cuh"
#include "cuda/totals.cuh"
#include "program/plan.h"

namespace onnx_ops {
namespace {

int64_t counts_needed(const Call& call, int step) {
  const Reduction& result = call.values[step].result;
  return !call.stores(step) && result.needs_counts() ? result.length : 0;
}

template <class T>
void run_pass(const Call& call, const std::vector<int>& results, Context& context) {
  int64_t counted = 0;
  for (const int step : results) {
    counted += counts_needed(call, step);
  }
  const Scratch<Count> counts(context, call.values[results[0]].result.device, counted);
  if (context.has_failed()) {
    return;
  }
  Pass pass = {results};
  for (const int step : results) {
    const Reduction& result = call.values[step].result;
    counted -= counts_needed(call, step);
    pass.counts.push_back(counts_needed(call, step) ? counts.data() + counted : nullptr);
    if (!call.stores(step)) {
      begin<T>(context, result, pass.counts.back());
    }
  }
  if (!run_compiled(call, pass, context)) {
    interpret(call, pass, context);
  }
  for (size_t place = 0; place < results.size(); ++place) {
    const Reduction& result = call.values[results[place]].result;
    if (pass.counts[place]) {
      launch(context, result.length * result.width, Finish<T>{result, pass.counts[place]});
    }
  }
}

}  // namespace

void run_on_cuda(const Call& call, Context& context) {
  for (const std::vector<int>& results : by_edges(call)) {
    call.type == kDouble ? run_pass<double>(call, results, context) : run_pass<float>(call, results, context);
  }
}

}  // namespace onnx_ops
