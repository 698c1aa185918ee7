// ReduceRows and ReduceGroups, as docs/kernels.md specifies them: what both devices share.
#pragma once

#include <cmath>

#include "runtime.h"

namespace onnx_ops {

enum class Operator { kSum, kMax, kMin };
enum class Start { kZeros, kOnto, kOver, kIdentity };  // groups start from the identity

// What a node's name says.
struct Traits {
  Operator op;
  Start start;
  Type type;
  bool is_mean, is_gathered, is_scaled;

  ON_BOTH bool has_groups() const { return start == Start::kIdentity; }
  ON_BOTH bool needs_counts() const {
    return is_mean || start == Start::kOver || (start == Start::kZeros && op != Operator::kSum);
  }
};

struct Indices {
  const void* data;
  bool is_wide;

  ON_BOTH int64_t operator[](int64_t at) const {
    return is_wide ? static_cast<const int64_t*>(data)[at] : static_cast<const int32_t*>(data)[at];
  }
};

// A position counted from the front. It is negative if the position is out of range.
ON_BOTH int64_t from_front(int64_t position, int64_t length) {
  position += position < 0 ? length : 0;
  return position < length ? position : -1;
}

struct Half {
  uint16_t bits;

  // Without branches or a processor's own instruction, so that loops over it vectorise anywhere.
  ON_BOTH operator float() const {
    const uint32_t moved = (bits & 0x7fffu) << 13, exponent = bits & 0x7c00u;
    const uint32_t normal = moved + (exponent == 0x7c00u ? 224u << 23 : 112u << 23);
    const uint32_t tiny = bits_as<uint32_t>(bits_as<float>(moved + (113u << 23)) - 0x1p-14f);
    return bits_as<float>((exponent ? normal : tiny) | (bits & 0x8000u) << 16);
  }
};

// One run of a node. Its shapes have been checked, but not its indices.
struct Problem : Traits {
  Problem(Context& context, const Traits& traits);

  const OrtMemoryInfo* device;
  void* result;
  const void* initial = nullptr;
  int64_t length, width;  // of the result
  Indices keys;           // the destinations, or the groups' bounds
  int64_t terms = 0;
  const void* rows;
  Type rows_type;
  int64_t row_count;
  Indices sources = {};
  const void* scale = nullptr;
  int64_t heads = 1;
  int64_t source_count = 0;
  int64_t source_step, scale_step = 0;  // 0 where one entry serves every term

  bool is_empty() const { return !length || !width; }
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

  // The value of an element of the result, from the `total` of its `count` terms and of what it started from.
  template <class T>
  ON_BOTH T finished(T total, int64_t count, int64_t element) const {
    if (!count && start != Start::kOnto) return initial ? static_cast<const T*>(initial)[element] : 0;
    return is_mean ? total / static_cast<T>(count + (start == Start::kOnto)) : total;
  }

 private:
  void read_rows(Context& context);
  void read_scale(Context& context);
  void read_keys(Context& context);
};

template <Operator op, class T>
ON_BOTH T identity() {
  return op == Operator::kSum ? 0 : op == Operator::kMax ? -INFINITY : INFINITY;
}

// NaN wins from either side, as in PyTorch.
template <Operator op, class T>
ON_BOTH T combined(T total, T term) {
  if (op == Operator::kSum) return total + term;
  const T extreme = (op == Operator::kMax ? term > total : term < total) ? term : total;
  return term != term ? T(NAN) : extreme;  // choosing `term` here would be compiled to a masked store, which is slow
}

// Calls `Kernel<op, the result's type, the rows' type>::run(problem, context)`.
template <template <Operator, class, class> class Kernel, Operator op = Operator::kSum>
void run_as(const Problem& problem, Context& context) {
  if constexpr (op != Operator::kMin) {
    if (problem.op != op) return run_as<Kernel, static_cast<Operator>(static_cast<int>(op) + 1)>(problem, context);
  }
  if (problem.rows_type == kDouble) return Kernel<op, double, double>::run(problem, context);
  if (problem.rows_type == kFloat) return Kernel<op, float, float>::run(problem, context);
  Kernel<op, float, Half>::run(problem, context);
}

void reduce_on_cpu(const Problem& problem, Context& context);
void reduce_on_cuda(const Problem& problem, Context& context);

}  // namespace onnx_ops
