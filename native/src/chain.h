// The CPU's chains: short functions of wide rows, each applied to the value of the one before.
//
// That value stays in the processor's vector registers, so a chain makes one pass however long it is. It takes a piece
// of `kLanes` elements from each of `kAbreast` edges at a time, which spreads the cost of choosing each function.
#pragma once

#include "tile.h"

namespace onnx_ops {

// Which operands of a function are the value of the chain so far.
enum class Held : uint8_t { kFirst, kSecond, kBoth };

template <class T>
struct Link {
  Function function;
  Held held;
  Rows<T> other;  // operand, unless both are held
};

// It reads the rows of whole sets of `kAbreast` edges, and writes only those of `edges`.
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
