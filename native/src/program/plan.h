// A program for the shapes in hand, as instructions on flat rows. Either device runs them on a tile of edges at a time.
#pragma once

#include "program/call.h"

namespace onnx_ops {

// The edges that a chain takes at a time.
constexpr int kAbreast = 4;

enum class Action : uint8_t {
  kNumber,  // one number for every element, which only kApply reads
  kLoad,
  kGather,  // `count` rows of `inner` elements, at the positions in a row of `among`
  kSample,  // `count` points, each of `inner` channels
  kApply,
  kMatMul,  // [outer, count] by [count, inner]. With no second operand, it reads the matrix where it lies.
  // These see their operand as [outer, count, inner], apart from what each says.
  kSpread,  // repeats a count of 1
  kSwap,    // [outer, count, across, inner] becomes [outer, across, count, inner]
  kSlice,   // takes the result's share of `count` from `inner` on
  kJoin,    // `count` elements of the first operand, then `inner` of the second
  kFold,    // of a summand
  kStore,
  kReduce,  // the operand, or its product with one number of a second for each `inner` elements
};

// What a sum makes of its operands as it reads them, which spares a score or a distance the passes before it.
enum class Summand : uint8_t { kFirst, kProduct, kSquaredDifference, kAbsoluteDifference };

// For numbers, and for vectors of them.
template <class T>
ON_BOTH void add_summand(Summand summand, const T& a, const T& b, T& total) {
  const T apart = a - b;
  if (summand == Summand::kFirst) {
    total += a;
  }
  if (summand == Summand::kProduct) {
    total += a * b;
  }
  if (summand == Summand::kSquaredDifference) {
    total += apart * apart;
  }
  if (summand == Summand::kAbsoluteDifference) {
    total += apart > -apart ? apart : -apart;
  }
}

// Which row of a tensor belongs to an edge.
struct Lookup {
  Indices indices;  // with no data, the edge's own number
  int64_t step;     // 0 where one row serves every edge
  int64_t length;

  ON_BOTH int64_t operator[](int64_t edge) const { return indices.data ? indices[edge * step] : edge * step; }
};

struct Flag {
  uint8_t byte;

  ON_BOTH operator float() const { return byte != 0; }
};

// An element of an input, whose type is T, float16 or bool.
template <class T>
ON_BOTH T number_at(const void* data, Type type, int64_t at) {
  if (type == kHalf) {
    return static_cast<const Half*>(data)[at];
  }
  if (type == kBool) {
    return static_cast<const Flag*>(data)[at];
  }
  return static_cast<const T*>(data)[at];
}

struct Instruction {
  Action action;
  Function function = {};
  int operands[3] = {-1, -1, -1};  // earlier instructions
  int width = 0;
  int outer = 1, count = 1, inner = 1, across = 1;
  const void* data = nullptr;  // to load
  Type type = kAny;
  int lookup = -1;  // to load, store or reduce by
  Lookup among = {};
  Sampling sampling = {};
  void* stored = nullptr;
  int reduction = -1;            // of the plan's
  Operator op = Operator::kSum;  // of a fold
  Summand summand = Summand::kFirst;
  bool is_held = false;       // it is a link whose only reader takes it over, so that it needs no register
  bool is_overrun = false;    // by a reader, so that it needs the slack of a register
  bool is_invariant = false;  // it is the same for all edges, and is computed for the first tile only
  int slot = -1;              // the register that it fills, if any

  ON_BOTH bool is_result() const { return action == Action::kStore || action == Action::kReduce; }
};

class Plan {
 public:
  // Of a device.
  struct Habits {
    int64_t in_place_width;    // rows from this width on are read where they lie
    int64_t in_place_columns;  // likewise, for the matrix of a product
    bool hoists;               // what is the same for all edges
    bool overwrites;           // a function may fill the register of an operand that is then done with
    int64_t chained_width;     // from this width on, links are joined into chains, which take pieces this wide
  };

  // For some results of a call, which have equally many edges.
  Plan(const Call& call, const std::vector<int>& results, Habits habits);

  // The elements of all registers together, for one edge.
  int64_t footprint() const;
  // The elements that are computed for one edge.
  int64_t work() const;
  // Where each register starts for a tile of this many edges, and at the end their total. They are `slack` apart.
  std::vector<int64_t> places(int64_t tile, int64_t slack) const;

  // Whether an instruction's register holds one row for all edges. A narrow one is repeated, to be taken as one long
  // row.
  bool has_one_row(const Instruction& made) const { return made.is_invariant && made.width >= habits_.in_place_width; }

  const int64_t edges;
  const OrtMemoryInfo* const device;
  std::vector<Instruction> instructions;
  std::vector<Lookup> lookups;
  std::vector<Reduction> reductions;

 private:
  struct Register {
    int width;
    bool has_one_row;
  };

  int add(const Instruction& instruction);
  int lookup_for(const Lookup& lookup);
  Lookup own_row(const Extent& extent) const { return {{}, extent.count() != 1, extent.count()}; }
  Lookup by_index(const Value& index, int64_t length) const;
  int computed(int step);
  int compute(int step);
  Instruction loading(int step);
  int gather(int step);
  int sample(int step);
  int multiply(int step);
  int transpose(int step);
  int apply(int step);
  int spread(int step, const Extent& whole);
  int cut_or_join(int step);
  int fold(int step);
  bool is_only_for(int step, Function function, int readers = 1) const;
  bool comes_from_a_link(int step) const;
  void store(int step, bool is_in_order);
  void reduce(int step);
  bool is_wide_link(const Instruction& instruction) const;
  bool may_end_a_chain(const Instruction& instruction) const;
  void hoist();
  void join_chains();
  void assign_registers();

  const Call& call_;
  const Habits habits_;
  std::vector<int> made_;     // the instruction of each step
  std::vector<int> readers_;  // how many each step has
  std::vector<Register> registers_;
};

// Results, in sets that are `alike(one, other)`.
template <class Alike>
std::vector<std::vector<int>> passes(const std::vector<int>& results, Alike alike) {
  std::vector<std::vector<int>> found;
  for (const int result : results) {
    size_t pass = 0;
    while (pass < found.size() && !alike(found[pass][0], result)) {
      ++pass;
    }
    if (pass == found.size()) {
      found.emplace_back();
    }
    found[pass].push_back(result);
  }
  return found;
}

inline std::vector<std::vector<int>> by_edges(const Call& call) {
  return passes(call.results, [&](int one, int other) { return call.edges(one) == call.edges(other); });
}

}  // namespace onnx_ops
