// The CPU's loops over the rows of a tile of edges, one for each kind of instruction.
#pragma once

#include "cpu/schedule.h"
#include "program/plan.h"

namespace onnx_ops {

template <class T>
constexpr int kLanes = 64 / sizeof(T);  // the elements that a loop takes at a time

template <class T>
constexpr int kSlack = 4 * kLanes<T>;  // at the end of a register, which a loop may overrun

// Rows come in random order, which no processor foresees. So each is asked for this many edges before its turn.
constexpr int kEdgesAhead = 8, kEdgesAheadOfAReduction = 32;

// The edges past the end of a tile whose rows a loop may look up.
constexpr int kEdgesPast = kEdgesAhead + kAbreast;

// Which row of a tensor each edge of a tile takes. They go on for `kEdgesPast`.
using Positions = const uint32_t*;

// The rows of a tile, in a register or where they lie.
template <class T>
struct Rows {
  const T* const* starts;
  const T* const* later_starts;  // in a register, the same: to ask for what lies beyond would rob another thread
  int64_t mask;                  // for a column: 0 makes every one the first

  ON_BOTH const T* operator[](int64_t edge) const { return starts[edge]; }
  ON_BOTH const T* coming(int64_t edge) const { return later_starts[edge]; }
  ON_BOTH bool is_scattered() const { return later_starts != starts; }
};

// A long function of a register, which it may fill itself. It overruns both by up to `kSlack`.
template <class T>
void apply_series(Function function, const T* source, T* filled, int64_t count);

template <class T>
struct Loops {
  // Each fills the `width` elements that the instruction has for each edge.
  static void load(const Instruction& step, Positions positions, T* filled, int64_t edges);
  static void gather(const Instruction& step, Positions positions, T* filled, int64_t edges);
  static void swap(const Instruction& step, Rows<T> source, T* filled, int64_t edges);
  static void spread(const Instruction& step, Rows<T> source, bool is_flat, T* filled, int64_t edges);

  // The operands are flat if all are in registers. Rows that are not have at least `kLanes` elements.
  static void apply(const Instruction& step, const Rows<T>* operands, bool is_flat, T* filled, int64_t edges);
  static void fold(const Instruction& step, const Rows<T>* operands, bool is_flat, T* filled, int64_t edges);

  // Part of each row, to lines that are `step` apart.
  static void copy(Rows<T> source, int64_t column, int64_t length, T* lines, int64_t step, int64_t edges);

  // The same for rows that lie `apart` in one register.
  static void copy(const T* source, int64_t apart, int64_t length, T* lines, int64_t step, int64_t rows);

  // To the rows of a tensor at these positions.
  static void scatter(Rows<T> source, int64_t width, T* tensor, Positions positions, int64_t edges);

  static void reduce(const Instruction& step, Operator op, const Rows<T>* operands, Positions destinations,
                     Totals<T> totals, int64_t edges);
};

}  // namespace onnx_ops
