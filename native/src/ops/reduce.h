// ReduceRows and ReduceGroups, as docs/reference/custom-ops.md specifies them: what both devices share.
#pragma once

#include "ops/reduction.h"

namespace onnx_ops {

// What a node's name says.
struct Traits {
  Manner manner;
  Type type;
  bool is_gathered, is_scaled;
};

// One run of a node. Its shapes have been checked, but not its indices.
struct Problem : Reduction {
  Problem(Context& context, const Traits& traits);

  Type type;
  bool is_gathered, is_scaled;
  Indices keys;  // the destinations, or the groups' bounds
  int64_t terms = 0;
  const void* rows;
  Type rows_type;
  int64_t row_count;
  Indices sources = {};
  const void* scale = nullptr;
  int64_t heads = 1;
  int64_t source_count = 0, scale_rows = 0;
  int64_t source_step, scale_step = 0;  // 0 where one entry serves every term

  ON_BOTH int64_t source(int64_t term) const { return is_gathered ? sources[term * source_step] : term * source_step; }

  // The group that holds a term. Even disordered bounds give one in [0, length).
  ON_BOTH int64_t group_of(int64_t term) const {
    int64_t low = 0, high = length - 1;
    while (low < high) {
      const int64_t middle = low + (high - low) / 2;
      if (keys[middle + 1] > term) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }

 private:
  void read_rows(Context& context);
  void read_scale(Context& context);
  void read_keys(Context& context);
};

// Calls `Kernel<op, the result's type, the rows' type>::run(problem, context)`.
template <template <Operator, class, class> class Kernel, Operator op = Operator::kSum>
void run_as(const Problem& problem, Context& context) {
  if constexpr (op != Operator::kMin) {
    if (problem.op != op) {
      return run_as<Kernel, static_cast<Operator>(static_cast<int>(op) + 1)>(problem, context);
    }
  }
  if (problem.rows_type == kDouble) {
    return Kernel<op, double, double>::run(problem, context);
  }
  if (problem.rows_type == kFloat) {
    return Kernel<op, float, float>::run(problem, context);
  }
  Kernel<op, float, Half>::run(problem, context);
}

void reduce_rows_on_cpu(const Problem& problem, Context& context);
void reduce_rows_on_cuda(const Problem& problem, Context& context);
void reduce_groups_on_cpu(const Problem& problem, Context& context);
void reduce_groups_on_cuda(const Problem& problem, Context& context);

}  // namespace onnx_ops
