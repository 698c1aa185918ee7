// Reading and checking the inputs of an EdgeProgram. Each step accepts the shapes that its standard operator does.
#include "program/call.h"

#include <algorithm>

namespace onnx_ops {
namespace {

constexpr int64_t kWidestRow = 1 << 28;  // so that places in a row fit in 32 bits
constexpr int64_t kMostRows = UINT32_MAX;

// Empty axes count as 1, so that no part of a row overflows either.
void check_limits(Context& context, const Extent& extent) {
  REQUIRE(extent.count() >= 0 && extent.count() <= kMostRows, "the number of rows must be from 0 to 2**32 - 1");
  int64_t width = 1;
  for (int axis = 1; axis < extent.rank; ++axis) {
    const int64_t size = extent.sizes[axis];
    REQUIRE(size >= 0 && size <= kWidestRow / width, "a row must have from 0 to 2**28 elements");
    width *= std::max<int64_t>(size, 1);
  }
}

void broadcast(Context& context, Extent& whole, const Extent& other) {
  if (!whole.rank) {
    whole = other;
  }
  REQUIRE(!other.rank || other.rank == whole.rank, "the operands of a step must have one rank, or none");
  for (int axis = 0; axis < other.rank; ++axis) {
    int64_t& size = whole.sizes[axis];
    REQUIRE(size == other.sizes[axis] || size == 1 || other.sizes[axis] == 1, "the operands do not broadcast");
    size = size == 1 ? other.sizes[axis] : size;
  }
}

void broadcast_edges(Context& context, Extent& extent, const Extent& other) {
  Extent edges = {1, {extent.count()}};
  broadcast(context, edges, {1, {other.count()}});
  extent.sizes[0] = edges.count();
}

void reshape(Context& context, Extent& extent, const Step& step) {
  const Extent before = extent;
  extent.rank = step.number_count + 1;
  for (int axis = 1; axis < extent.rank; ++axis) {
    const int64_t size = step.numbers[axis - 1];
    REQUIRE(-size < before.rank, "a reshape copies an axis that its operand lacks");
    extent.sizes[axis] = size < 0 ? before.sizes[-size] : size;
  }
  check_limits(context, extent);
  REQUIRE(context.has_failed() || extent.width() == before.width(), "a reshape must keep the width of a row");
}

void expand(Context& context, Extent& extent, const Step& step) {
  Extent asked = {step.number_count + 1};
  std::copy_n(step.numbers, step.number_count, asked.sizes + 1);
  broadcast(context, extent, asked);
}

void join(Context& context, Extent& extent, const Extent& back, int axis) {
  REQUIRE(back.rank == extent.rank, "the parts of a join must have one rank");
  for (int other = 0; other < extent.rank; ++other) {
    REQUIRE(other == axis || extent.sizes[other] == back.sizes[other], "the parts must agree in their other axes");
  }
  extent.sizes[axis] += back.sizes[axis];
}

void gather(Context& context, Extent& extent, const Extent& index) {
  REQUIRE(extent.count() || !(index.count() && index.width()), "a source is out of data bounds: there are no rows");
  const Extent table = extent;
  REQUIRE(index.rank + table.rank - 1 <= kMostAxes, "a gather's result has too many axes");
  extent = index;
  for (int axis = 1; axis < table.rank; ++axis) {
    extent.sizes[extent.rank++] = table.sizes[axis];
  }
}

void transpose(Context& context, Extent& extent, const Step& step) {
  const Extent before = extent;
  REQUIRE(step.number_count == before.rank - 1, "a transpose must list every axis of a row");
  for (int axis = 1; axis < extent.rank; ++axis) {
    extent.sizes[axis] = before.sizes[step.numbers[axis - 1]];
  }
}

void multiply(Context& context, Extent& extent, const Extent& matrix) {
  REQUIRE(extent.rank >= 2 && matrix.rank == 3, "a product needs rows with an axis, and a matrix");
  int64_t& last = extent.sizes[extent.rank - 1];
  REQUIRE(last == matrix.sizes[1], "the operands of a product must agree in their shared axis");
  last = matrix.sizes[2];
  broadcast_edges(context, extent, matrix);
}

}  // namespace

Call::Call(Context& context, const Program& program, Type type)
    : steps(program.steps), type(type), values(steps.size()) {
  read_sources(context);
  work_out(context);
  if (!context.has_failed()) {
    allocate(context);
  }
}

Call::Call(Context& context, const Program& program, Type type, std::vector<Value> given)
    : steps(program.steps), type(type), values(std::move(given)) {
  work_out(context);
}

void Call::work_out(Context& context) {
  for (size_t step = 0; step < steps.size() && !context.has_failed(); ++step) {
    if (!steps[step].is_source()) {
      work_out(context, step);
    }
    if (steps[step].is_result()) {
      results.push_back(step);
    }
    check_limits(context, values[step].extent);
  }
}

void Call::read_sources(Context& context) {
  const Input sizes(context, 0);
  REQUIRE(sizes.shape.size() == 1, "the sizes must be 1-d");
  size_t position = 1;
  int64_t taken = 0;
  for (size_t step = 0; step < steps.size(); ++step) {
    Value& value = values[step];
    if (steps[step].verb == Verb::kInput) {
      read_input(context, position++, step);
    } else if (steps[step].is_index()) {
      read_index(context, position++, step);
    } else if (steps[step].verb == Verb::kShape) {
      value.extent.rank = steps[step].numbers[0];
      REQUIRE(taken + value.extent.rank <= sizes.shape[0], "there are too few sizes");
      std::copy_n(static_cast<const int64_t*>(sizes.data) + taken, value.extent.rank, value.extent.sizes);
      taken += value.extent.rank;
    }
  }
  REQUIRE(!taken || taken == sizes.shape[0], "there are too many sizes");
  REQUIRE(position == input_count(context), "there must be one input for each that the program takes");
}

void Call::read_input(Context& context, size_t position, int step) {
  const Input given(context, position);
  REQUIRE(given.shape.size() == size_t(steps[step].numbers[0]), "an input must have the rank that the program says");
  REQUIRE(given.type == type || given.type == kBool || given.type == kHalf, "an input has the wrong type");
  Value& value = values[step];
  value.data = given.data;
  value.type = given.type;
  value.extent.rank = given.shape.size();
  std::copy(given.shape.begin(), given.shape.end(), value.extent.sizes);
}

// A list of positions, one row of a matrix of them, or a matrix with a row for each edge.
void Call::read_index(Context& context, size_t position, int step) {
  const Input given(context, position);
  const bool is_a_row = steps[step].number_count;
  const int64_t row = steps[step].numbers[0];
  const bool is_a_matrix = steps[step].verb == Verb::kIndices;
  REQUIRE(given.shape.size() == size_t(1 + (is_a_row || is_a_matrix)),
          "indices must have the rank that the program says");
  REQUIRE(given.type == kInt32 || given.type == kInt64, "indices must be int32 or int64");
  REQUIRE(!is_a_row || row < given.shape[0], "a row of indices is out of data bounds");
  Value& value = values[step];
  value.type = given.type,
  value.extent = is_a_matrix ? Extent{2, {given.shape[0], given.shape[1]}} : Extent{1, {given.shape.back()}};
  value.data = static_cast<const char*>(given.data) + row * given.shape.back() * (given.type == kInt64 ? 8 : 4);
}

void Call::work_out(Context& context, int number) {
  const Step& step = steps[number];
  Extent& extent = values[number].extent = operand(number, 0).extent;
  const bool has_axis = step.verb == Verb::kSlice || step.verb == Verb::kJoin || step.verb == Verb::kFold;
  const int64_t axis = has_axis ? step.numbers[0] : 0;
  REQUIRE(step.verb == Verb::kApply || axis < extent.rank, "a step needs an axis that its operand lacks");
  switch (step.verb) {
    case Verb::kGather:
      return gather(context, extent, operand(number, 1).extent);
    case Verb::kReshape:
      return reshape(context, extent, step);
    case Verb::kExpand:
      return expand(context, extent, step);
    case Verb::kSlice:
      extent.sizes[axis] =
          std::min(step.numbers[2], extent.sizes[axis]) - std::min(step.numbers[1], extent.sizes[axis]);
      return;
    case Verb::kJoin:
      return join(context, extent, operand(number, 1).extent, axis);
    case Verb::kTranspose:
      return transpose(context, extent, step);
    case Verb::kMatMul:
      return multiply(context, extent, operand(number, 1).extent);
    case Verb::kSample:
      return check_sampling(context, number);
    case Verb::kFold:
      extent.sizes[axis] = 1;
      return;
    case Verb::kReduce:
      return check_reduction(context, number);
    default:
      for (int place = 1; place < step.operand_count; ++place) {
        broadcast(context, extent, operand(number, place).extent);
      }
  }
}

void Call::check_sampling(Context& context, int step) {
  const Value& maps = operand(step, 0);
  const Extent& chosen = operand(step, 1).extent;
  Extent& extent = values[step].extent = operand(step, 2).extent;
  REQUIRE(maps.extent.rank == 4 && maps.type == type, "the maps must be 4-d, and of the program's type");
  REQUIRE(extent.rank >= 2 && extent.sizes[extent.rank - 1] == 2, "each point must have two coordinates");
  REQUIRE(extent.count() == chosen.count(), "there must be a map and a row of points for each edge");
  REQUIRE(maps.extent.product(0, 3) || !extent.count(), "a source is out of data bounds: the maps have no pixels");
  extent.sizes[extent.rank - 1] = maps.extent.sizes[3];
}

void Call::check_reduction(Context& context, int step) {
  const Value& start = operand(step, 0);
  const Extent& terms = operand(step, 2).extent;
  REQUIRE(steps[step].manner.start == Start::kZeros || start.type == type, "a start has the wrong type");
  REQUIRE(terms.rank && terms.width() == start.extent.width(),
          "the rows must have an axis, and be as wide as the result's");
  REQUIRE(terms.count() == edges(step) || terms.count() == 1, "there must be one term, or one for each destination");
  REQUIRE(start.extent.count() || !edges(step), "a destination is out of data bounds, as the result has no rows");
}

void Call::allocate(Context& context) {
  REQUIRE(results.size() == output_count(context), "there must be one output for each result of the program");
  for (size_t position = 0; position < results.size(); ++position) {
    const int step = results[position];
    const Extent& extent = values[step].extent;
    const Output output(context, extent.shape(), position);
    values[step].result = {steps[step].manner,    output.device,  output.data,
                           operand(step, 0).data, extent.count(), extent.width()};
  }
}

}  // namespace onnx_ops
