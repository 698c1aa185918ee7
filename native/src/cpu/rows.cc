// ReduceRows on the CPU, as the program that gathers, scales and reduces.
#include "ops/reduce.h"
#include "program/call.h"

namespace onnx_ops {
namespace {

class Draft {
 public:
  int source(Verb verb, Value value) { return add({verb, {}, {}, 0, 0, {}, {}}, value); }

  int index(Indices indices, int64_t count) {
    return source(Verb::kIndex, {{1, {count}}, indices.data, indices.is_wide ? kInt64 : kInt32});
  }

  int add(const Step& step, Value value = {}) {
    program.steps.push_back(step);
    values.push_back(value);
    return values.size() - 1;
  }

  Program program;
  std::vector<Value> values;
};

}  // namespace

// A row has an axis for the heads, along which the scale broadcasts.
void reduce_rows_on_cpu(const Problem& p, Context& context) {
  const int64_t head_width = p.heads ? p.width / p.heads : 0;
  Draft draft;
  const int start =
      draft.source(p.initial ? Verb::kInput : Verb::kShape, {{2, {p.length, p.width}}, p.initial, p.type});
  const int destinations = draft.index(p.keys, p.terms);
  int terms = draft.source(Verb::kInput, {{3, {p.row_count, p.heads, head_width}}, p.rows, p.rows_type});
  if (p.is_gathered) {
    terms = draft.add({Verb::kGather, {}, {}, 2, 0, {terms, draft.index(p.sources, p.source_count)}, {}});
  }
  if (p.is_scaled) {
    const int scale = draft.source(Verb::kInput, {{3, {p.scale_rows, p.heads, 1}}, p.scale, p.type});
    terms = draft.add({Verb::kApply, Function::mul, {}, 2, 0, {terms, scale}, {}});
  }
  draft.add({Verb::kReduce, {}, p, 3, 0, {start, destinations, terms}, {}}, {{}, nullptr, kAny, p});
  const Call call(context, draft.program, p.type, std::move(draft.values));
  if (!context.has_failed()) {
    run_on_cpu(call, context);
  }
}

}  // namespace onnx_ops
