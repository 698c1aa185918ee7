// Reducing terms into the rows of a result: what every kind of node and both devices share.
#pragma once

#include <cmath>

#include "ort/runtime.h"

namespace onnx_ops {

// clang-format off
ALSO_AS_TEXT(kOperatorText,
enum class Operator { kSum, kMax, kMin };

template <Operator op, class T>
ON_BOTH T identity() {
  return op == Operator::kSum ? 0 : op == Operator::kMax ? -INFINITY : INFINITY;
}

// NaN wins from either side, as in PyTorch.
template <Operator op, class T>
ON_BOTH T combined(T total, T term) {
  if (op == Operator::kSum) return total + term;
  const T extreme = (op == Operator::kMax ? term > total : term < total) ? term : total;
  return term != term ? T() + NAN : extreme;  // choosing `term` here would be compiled to a masked store, which is slow
}
)
// clang-format on

enum class Start { kZeros, kOnto, kOver, kIdentity };  // groups start from the identity

struct Manner {
  Operator op;
  Start start;
  bool is_mean;

  ON_BOTH bool has_groups() const { return start == Start::kIdentity; }
  ON_BOTH bool needs_counts() const {
    return is_mean || start == Start::kOver || (start == Start::kZeros && op != Operator::kSum);
  }
};

// With the two parts of its name, such as "amax" and "_onto".
struct NamedManner {
  const char *reduction, *start;
  Manner manner;
};

std::vector<NamedManner> manners();

struct Indices {
  const void* data;
  bool is_wide;

  ON_BOTH int64_t operator[](int64_t at) const {
    return is_wide ? static_cast<const int64_t*>(data)[at] : static_cast<const int32_t*>(data)[at];
  }

  // Calls `visit` with a pointer of their own type, which spares a loop the choice.
  template <class Visit>
  auto with_data(Visit visit) const {
    return is_wide ? visit(static_cast<const int64_t*>(data)) : visit(static_cast<const int32_t*>(data));
  }
};

void read_indices(Context& context, size_t position, Indices* indices, int64_t* count);

// clang-format off
ALSO_AS_TEXT(kReadingText,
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
)
// clang-format on

// One result of a node.
struct Reduction : Manner {
  const OrtMemoryInfo* device = nullptr;
  void* result = nullptr;
  const void* initial = nullptr;
  int64_t length = 0, width = 0;

  bool is_empty() const { return !length || !width; }
  ON_BOTH bool needs_counts() const { return width && Manner::needs_counts(); }

  // The value of an element of the result, from the `total` of its `count` terms and of what it started from.
  template <class T>
  ON_BOTH T finished(T total, int64_t count, int64_t element) const {
    if (!count && start != Start::kOnto) {
      return initial ? static_cast<const T*>(initial)[element] : 0;
    }
    return is_mean ? total / static_cast<T>(count + (start == Start::kOnto)) : total;
  }
};

template <Operator op>
struct By {
  static constexpr Operator kOp = op;
};

// Calls `visit` with the operator as a type.
template <class Visit>
ON_DEVICE void with_operator(Operator op, Visit visit) {
  if (op == Operator::kSum) {
    return visit(By<Operator::kSum>());
  }
  if (op == Operator::kMax) {
    return visit(By<Operator::kMax>());
  }
  visit(By<Operator::kMin>());
}

}  // namespace onnx_ops
