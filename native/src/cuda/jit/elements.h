// The statements that compute a few elements of a value, from the inputs and from what earlier stages have kept.
#pragma once

#include "cuda/jit/stages.h"
#include "cuda/jit/writer.h"

namespace onnx_ops {

constexpr size_t kLongestSource = 1 << 18;  // beyond this, compiling would take too long

const char* name_of(Operator op);

// Whether an input or a result may be taken in packs.
bool is_aligned(const Value& value, Type type);

// The variable `edge` names an edge of the tile that starts at `first`. `at` is a place in its row, and a multiple of
// `count`, which is 1 or `kPack` and divides the row's width.
class Elements {
 public:
  Elements(const Call& call, const Stages& stages, Writer& out) : call_(call), stages_(stages), out_(out) {}

  Lanes of(int step, const std::string& at, int count);

  // The same, even if the step is kept.
  Lanes computed(int step, const std::string& at, int count);

  // The row of a table or a result that an index names for this edge. It is negative if that is out of range.
  std::string row_at(int index, int table, const std::string& neighbour = "0");

  // A place in a fold's operand.
  std::string term_of(int fold, const std::string& at, const std::string& term);

 private:
  int64_t whole_run(int step) const;
  Lanes one_by_one(int step, const std::string& at, int count);
  Lanes unpacked(const std::string& pack, int count, const char* conversion = "T($)");
  Lanes read(int input, const std::string& row, const std::string& column, int count);
  Lanes broadcast(int step, const Extent& whole, const std::string& at, int count);
  Lanes applied(int step, const std::string& at, int count);
  Lanes gathered(int step, const std::string& at, int count);
  Lanes sampled(int step, const std::string& at, int count);
  Lanes transposed(int step, const std::string& at, int count);
  Lanes sliced(int step, const std::string& at, int count);
  Lanes joined(int step, const std::string& at, int count);
  Lanes folded(int step, const std::string& at, int count);
  Lanes multiplied(int step, const std::string& at, int count);

  template <class Body>
  void loop(int64_t turns, Body body);

  const Call& call_;
  const Stages& stages_;
  Writer& out_;
};

}  // namespace onnx_ops
