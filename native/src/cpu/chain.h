// The CPU's chains: short functions of wide rows, each applied to the value of the one before.
//
// That value stays in the processor's vector registers, so a chain makes one pass however long it is. It takes a piece
// of `kLanes` elements from each of `kAbreast` edges at a time, which spreads the cost of choosing each function.
#pragma once

#include "cpu/tile.h"

namespace onnx_ops {

// A function's operands: the value of the chain so far, and a row for each edge or one that all edges share.
enum class Form { kHeldAlone, kHeldThenRows, kRowsThenHeld, kHeldThenShared, kSharedThenHeld, kCount };

// One number for both, so that choosing takes one jump.
constexpr int code_of(Function function, Form form) { return int(function) * int(Form::kCount) + int(form); }

template <class T>
struct Link {
  int code;
  Rows<T> other;
};

// It computes whole sets of `kAbreast` edges, for which a register has room. No result gets more than `edges`.
template <class T>
struct Chain {
  // Each ends the chain as its instruction asks. Rows, and the runs that are summed, have at least `kLanes` elements.
  void fill(const Instruction& step, T* filled, int64_t edges) const;
  void sum(const Instruction& step, T* filled, int64_t edges) const;
  void reduce(const Instruction& step, Operator op, Positions destinations, Totals<T> totals, int64_t edges) const;

  Rows<T> source;
  const Link<T>*first, *last;
};

}  // namespace onnx_ops
