#include <algorithm>
#include <numeric>

#include "cuda/jit/elements.h"

namespace onnx_ops {
namespace {

constexpr const char* kFunctionNames[] = {
#define ONNX_OPS_NAME(name, ...) #name,
    ONNX_OPS_FOR_EACH_FUNCTION(ONNX_OPS_NAME)
#undef ONNX_OPS_NAME
};

// The elements of a row from this axis on.
int64_t from_axis(const Extent& extent, int axis) { return extent.product(axis, extent.rank); }

int64_t slice_start(const Step& step, const Extent& whole) {
  const int axis = step.numbers[0];
  return std::min(step.numbers[1], whole.sizes[axis]) * from_axis(whole, axis + 1);
}

}  // namespace

const char* name_of(Operator op) {
  return op == Operator::kSum ? "Operator::kSum" : op == Operator::kMax ? "Operator::kMax" : "Operator::kMin";
}

bool is_aligned(const Value& value, Type type) {
  const void* const data = value.data ? value.data : value.result.result;
  return reinterpret_cast<uintptr_t>(data) % (kPack * (type == kDouble ? 8 : 4)) == 0;
}

Lanes Elements::of(int step, const std::string& at, int count) {
  if (!stages_.is_kept[step]) {
    return computed(step, at, count);
  }
  const int64_t width = call_.values[step].extent.width();
  return unpacked(out_.let("read<$>(shared + $ + edge * $ + $)", count, stages_.places[step], width, at), count);
}

Lanes Elements::computed(int number, const std::string& at, int count) {
  if (out_.source.size() > kLongestSource) {
    return Lanes(count);
  }
  return out_.remembered(filled_in("$ of step $ at $", count, number, at), [&] {
    const Step& step = call_.steps[number];
    const Extent& extent = call_.values[number].extent;
    if (whole_run(number) % count) {
      return one_by_one(number, at, count);
    }
    switch (step.verb) {
      case Verb::kInput:
        return read(number, extent.count() == 1 ? "0" : "first + edge", at, count);
      case Verb::kGather:
        return gathered(number, at, count);
      case Verb::kSample:
        return sampled(number, at, count);
      case Verb::kExpand:
        return broadcast(step.operands[0], extent, at, count);
      case Verb::kTranspose:
        return transposed(number, at, count);
      case Verb::kSlice:
        return sliced(number, at, count);
      case Verb::kJoin:
        return joined(number, at, count);
      case Verb::kFold:
        return folded(number, at, count);
      case Verb::kMatMul:
        return multiplied(number, at, count);
      case Verb::kApply:
        return applied(number, at, count);
      default:
        return of(step.operands[0], at, count);
    }
  });
}

// A pack must not cross a multiple of this, or its elements would not be neighbours in the operand.
int64_t Elements::whole_run(int number) const {
  const Step& step = call_.steps[number];
  const Value& value = call_.values[number];
  const Extent& extent = value.extent;
  const int axis = step.numbers[0];
  switch (step.verb) {
    case Verb::kInput:
      return is_aligned(value, call_.type) ? extent.width() : 1;
    case Verb::kGather:
      return is_aligned(call_.operand(number, 0), call_.type) ? call_.operand(number, 0).extent.width() : 1;
    case Verb::kSample:
      return is_aligned(call_.operand(number, 0), call_.type) ? extent.sizes[extent.rank - 1] : 1;
    case Verb::kMatMul:
      return extent.sizes[extent.rank - 1];
    case Verb::kTranspose:
      return step.numbers[step.number_count - 1] == extent.rank - 1 ? extent.sizes[extent.rank - 1] : 1;
    case Verb::kFold:
      return from_axis(extent, axis + 1);
    case Verb::kJoin:
      return std::gcd(from_axis(extent, axis), from_axis(call_.operand(number, 0).extent, axis));
    case Verb::kSlice: {
      const Extent& whole = call_.operand(number, 0).extent;
      return std::gcd(std::gcd(from_axis(extent, axis), from_axis(whole, axis)), slice_start(step, whole));
    }
    default:
      return extent.width();
  }
}

Lanes Elements::one_by_one(int step, const std::string& at, int count) {
  Lanes lanes;
  for (int lane = 0; lane < count; ++lane) {
    lanes.push_back(computed(step, out_.let("$ + $u", at, lane), 1)[0]);
  }
  return lanes;
}

Lanes Elements::unpacked(const std::string& pack, int count, const char* conversion) {
  Lanes lanes;
  for (int lane = 0; lane < count; ++lane) {
    lanes.push_back(filled_in(conversion, filled_in("$.values[$]", pack, lane)));
  }
  return lanes;
}

Lanes Elements::read(int input, const std::string& row, const std::string& column, int count) {
  const Value& value = call_.values[input];
  const char* const stored = value.type == kHalf ? "Half" : value.type == kBool ? "unsigned char" : "T";
  const std::string pack =
      out_.let("read_row<$, $>(given.slots[$], $, $, $)", count, stored, input, row, value.extent.width(), column);
  return unpacked(pack, count, value.type == kBool ? "T($ != 0)" : "T($)");
}

std::string Elements::row_at(int index, int table, const std::string& neighbour) {
  const Value& positions = call_.values[index];
  const std::string first =
      positions.extent.count() == 1 ? "0" : filled_in("(first + edge) * $", positions.extent.width());
  const char* const stored = positions.type == kInt64 ? "long long" : "int";
  return out_.let("look_up<$>(given.slots[$], $ + $, given.slots[$])", stored, index, first, neighbour, table);
}

// Neighbouring axes that are both repeated, or both not, count as one.
Lanes Elements::broadcast(int step, const Extent& whole, const std::string& at, int count) {
  const Extent& own = call_.values[step].extent;
  if (own.width() == whole.width()) {
    return of(step, at, count);
  }
  std::string place = "0u";
  int64_t last_run = 0;
  bool repeats_last = false;
  for (int end = whole.rank; end > 1;) {
    int first = end - 1;
    const bool repeats = own.size(first) == 1;
    while (first > 1 && (own.size(first - 1) == 1) == repeats) {
      --first;
    }
    const int64_t run = whole.product(first, end);
    if (!repeats) {
      place += filled_in(" + $ / $u % $u * $u", at, from_axis(whole, end), run, own.product(end, whole.rank));
    }
    if (!last_run && run > 1) {
      last_run = run;
      repeats_last = repeats;
    }
    end = first;
  }
  if (own.width() == 1 || (repeats_last && last_run % count == 0)) {
    return Lanes(count, of(step, out_.let("$", place), 1)[0]);
  }
  if (last_run % count == 0) {
    return of(step, out_.let("$", place), count);
  }
  Lanes lanes;
  for (int lane = 0; lane < count; ++lane) {
    lanes.push_back(broadcast(step, whole, out_.let("$ + $u", at, lane), 1)[0]);
  }
  return lanes;
}

Lanes Elements::applied(int number, const std::string& at, int count) {
  const Step& step = call_.steps[number];
  std::vector<Lanes> arguments(count);
  for (int place = 0; place < step.operand_count; ++place) {
    const Lanes operand = broadcast(step.operands[place], call_.values[number].extent, at, count);
    for (int lane = 0; lane < count; ++lane) {
      arguments[lane].push_back(operand[lane]);
    }
  }
  Lanes lanes;
  for (const Lanes& given : arguments) {
    lanes.push_back(out_.let("apply_$<T>($)", kFunctionNames[int(step.function)], listed(given)));
  }
  return lanes;
}

Lanes Elements::gathered(int number, const std::string& at, int count) {
  const int table = call_.steps[number].operands[0];
  const int index = call_.steps[number].operands[1];
  const int64_t width = call_.values[table].extent.width();
  if (call_.steps[index].verb == Verb::kIndex) {
    return read(table, row_at(index, table), at, count);
  }
  return read(table, row_at(index, table, filled_in("$ / $u", at, width)), filled_in("$ % $u", at, width), count);
}

Lanes Elements::sampled(int number, const std::string& at, int count) {
  const Step& step = call_.steps[number];
  const int64_t channels = call_.operand(number, 0).extent.sizes[3];
  const std::string x = of(step.operands[2], out_.let("$ / $u * 2", at, channels), 1)[0];
  const std::string y = of(step.operands[2], out_.let("$ / $u * 2 + 1", at, channels), 1)[0];
  const std::string sampling = out_.let("Sampling{int(given.slots[$].length), int(given.slots[$].width), $, $}", number,
                                        number, step.numbers[0], step.numbers[1]);
  const std::string map = row_at(step.operands[1], step.operands[0]);
  return unpacked(out_.let("sample<$, T>(given.slots[$], $, $, $, $ % $u, $, $)", count, step.operands[0], map,
                           sampling, channels, at, channels, x, y),
                  count);
}

Lanes Elements::transposed(int number, const std::string& at, int count) {
  const Step& step = call_.steps[number];
  const Extent& after = call_.values[number].extent;
  std::string place = "0u";
  for (int axis = 1; axis < after.rank; ++axis) {
    const int64_t stride = from_axis(call_.operand(number, 0).extent, step.numbers[axis - 1] + 1);
    place += filled_in(" + $ / $u % $u * $u", at, from_axis(after, axis + 1), after.sizes[axis], stride);
  }
  return of(step.operands[0], out_.let("$", place), count);
}

Lanes Elements::sliced(int number, const std::string& at, int count) {
  const Step& step = call_.steps[number];
  const Extent& whole = call_.operand(number, 0).extent;
  const int64_t length = from_axis(call_.values[number].extent, step.numbers[0]);
  const int64_t start = slice_start(step, whole);
  if (length == call_.values[number].extent.width()) {
    return of(step.operands[0], out_.let("$ + $u", at, start), count);
  }
  return of(step.operands[0],
            out_.let("$ / $u * $u + $u + $ % $u", at, length, from_axis(whole, step.numbers[0]), start, at, length),
            count);
}

Lanes Elements::joined(int number, const std::string& at, int count) {
  const Step& step = call_.steps[number];
  const int64_t front = from_axis(call_.operand(number, 0).extent, step.numbers[0]);
  const int64_t back = from_axis(call_.operand(number, 1).extent, step.numbers[0]);
  const bool has_one_line = front + back == call_.values[number].extent.width();
  const std::string line = has_one_line ? "0u" : out_.let("$ / $u", at, front + back);
  const std::string column = has_one_line ? at : out_.let("$ % $u", at, front + back);
  const Lanes lanes = out_.variables(count, "0");
  out_.block(filled_in("if ($ < $u)", column, front),
             [&] { out_.assign(lanes, of(step.operands[0], out_.let("$ * $u + $", line, front, column), count)); });
  out_.block("else", [&] {
    out_.assign(lanes, of(step.operands[1], out_.let("$ * $u + $ - $u", line, back, column, front), count));
  });
  return lanes;
}

// Calls `body` with the name of the counter.
template <class Body>
void Elements::loop(int64_t turns, Body body) {
  const std::string turn = out_.new_name();
  out_.line("#pragma unroll $", turns <= 8 ? turns : 4);
  out_.block(filled_in("for (unsigned $ = 0; $ < $; ++$)", turn, turn, turns, turn), [&] { body(turn); });
}

std::string Elements::term_of(int fold, const std::string& at, const std::string& term) {
  const Extent& terms = call_.operand(fold, 0).extent;
  const int axis = call_.steps[fold].numbers[0];
  const int64_t inner = from_axis(terms, axis + 1);
  return out_.let("($ / $u * $u + $) * $u + $ % $u", at, inner, terms.sizes[axis], term, inner, at, inner);
}

Lanes Elements::folded(int number, const std::string& at, int count) {
  const Step& step = call_.steps[number];
  const char* const op = name_of(step.manner.op);
  const Lanes totals = out_.variables(count, filled_in("identity<$, T>()", op));
  loop(call_.operand(number, 0).extent.sizes[step.numbers[0]], [&](const std::string& term) {
    const Lanes terms = of(step.operands[0], term_of(number, at, term), count);
    for (int lane = 0; lane < count; ++lane) {
      out_.line("$ = combined<$>($, $);", totals[lane], op, totals[lane], terms[lane]);
    }
  });
  return totals;
}

Lanes Elements::multiplied(int number, const std::string& at, int count) {
  const Step& step = call_.steps[number];
  const int64_t depth = call_.operand(number, 1).extent.sizes[1];
  const int64_t columns = call_.operand(number, 1).extent.sizes[2];
  const Lanes totals = out_.variables(count, "0");
  loop(depth, [&](const std::string& term) {
    const std::string factor = of(step.operands[0], out_.let("$ / $u * $u + $", at, columns, depth, term), 1)[0];
    const Lanes weights = of(step.operands[1], out_.let("$ * $u + $ % $u", term, columns, at, columns), count);
    for (int lane = 0; lane < count; ++lane) {
      out_.line("$ = fma($, $, $);", totals[lane], factor, weights[lane], totals[lane]);
    }
  });
  return totals;
}

}  // namespace onnx_ops
