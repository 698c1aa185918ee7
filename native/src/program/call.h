// One run of a program: its inputs, the shape of every step, and its outputs.
#pragma once

#include "program/program.h"
#include "program/sampling.h"

namespace onnx_ops {

// The first axis counts edges, and the others are those of a row. Rank 0 is one number for all.
struct Extent {
  int rank = 0;
  int64_t sizes[kMostAxes] = {1};

  int64_t count() const { return sizes[0]; }
  int64_t width() const { return product(1, rank); }
  int64_t size(int axis) const { return rank ? sizes[axis] : 1; }
  std::vector<int64_t> shape() const { return {sizes, sizes + rank}; }

  int64_t product(int first, int last) const {
    int64_t total = 1;
    for (; first < last; ++first) {
      total *= size(first);
    }
    return total;
  }
};

struct Value {
  Extent extent;
  const void* data = nullptr;  // of a source
  Type type = kAny;
  Reduction result = {};  // a store has only its place

  Indices indices() const { return {data, type == kInt64}; }
};

// Its shapes have been checked, but not its indices.
class Call {
 public:
  Call(Context& context, const Program& program, Type type);
  // For sources that have been read, and results that have been allocated.
  Call(Context& context, const Program& program, Type type, std::vector<Value> given);

  const Value& operand(int step, int place) const { return values[steps[step].operands[place]]; }

  // How many edges a result is computed for.
  int64_t edges(int result) const { return operand(result, steps[result].verb == Verb::kReduce).extent.count(); }

  bool stores(int result) const { return steps[result].verb == Verb::kStore; }

  Sampling sampling(int step) const {
    const Extent& maps = operand(step, 0).extent;
    return {int(maps.sizes[1]), int(maps.sizes[2]), steps[step].numbers[0] != 0, steps[step].numbers[1] != 0};
  }

  const std::vector<Step>& steps;
  const Type type;
  std::vector<Value> values;  // one for each step
  std::vector<int> results;   // their steps

 private:
  void read_sources(Context& context);
  void read_input(Context& context, size_t position, int step);
  void read_index(Context& context, size_t position, int step);
  void work_out(Context& context);
  void work_out(Context& context, int step);
  void check_sampling(Context& context, int step);
  void check_reduction(Context& context, int step);
  void allocate(Context& context);
};

void run_on_cpu(const Call& call, Context& context);
void run_on_cuda(const Call& call, Context& context);
void compile_ahead(const Program& program, Type type, const OrtKernelInfo* node);

}  // namespace onnx_ops
