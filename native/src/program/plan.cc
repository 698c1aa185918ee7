#include "program/plan.h"

#include <algorithm>

namespace onnx_ops {
namespace {

constexpr int64_t kProductsPerElement = 4;  // that take as long as any other instruction does
constexpr int64_t kShortestScaledRun = 8;   // a shorter one is quicker to spread

// The length of the runs in a row of `whole` that each share one element of `factor`, or 0 if it is spread otherwise.
int64_t scaled_run(const Extent& factor, const Extent& whole) {
  int axis = 1;
  while (axis < whole.rank && factor.size(axis) == whole.size(axis)) {
    ++axis;
  }
  return factor.product(axis, whole.rank) == 1 ? whole.product(axis, whole.rank) : 0;
}

}  // namespace

Plan::Plan(const Call& call, const std::vector<int>& wanted, Habits habits)
    : edges(call.edges(wanted[0])),
      device(call.values[wanted[0]].result.device),
      call_(call),
      habits_(habits),
      made_(call.steps.size(), -1),
      readers_(call.steps.size()) {
  for (const Step& step : call.steps) {
    for (int place = 0; place < step.operand_count; ++place) {
      ++readers_[step.operands[place]];
    }
  }
  const bool only_stores = std::all_of(wanted.begin(), wanted.end(), [&](int step) { return call.stores(step); });
  for (const int step : wanted) {
    call.stores(step) ? store(step, only_stores) : reduce(step);
  }
  if (habits.hoists) {
    hoist();
  }
  join_chains();
  assign_registers();
}

int64_t Plan::footprint() const {
  int64_t total = 0;
  for (const Register& held : registers_) {
    total += held.has_one_row ? 0 : held.width;
  }
  return std::max<int64_t>(total, 1);
}

int64_t Plan::work() const {
  int64_t total = 1;
  for (const Instruction& made : instructions) {
    const int64_t passes = made.action == Action::kMatMul ? 1 + made.count / kProductsPerElement : 1;
    total += made.is_invariant ? 0 : made.width * passes;
  }
  return total;
}

std::vector<int64_t> Plan::places(int64_t tile, int64_t slack) const {
  std::vector<int64_t> found = {0};
  for (const Register& held : registers_) {
    const int64_t rows = held.has_one_row ? kAbreast : tile;
    found.push_back(found.back() + (divided_up(rows * held.width, slack) + 1) * slack);
  }
  return found;
}

int Plan::add(const Instruction& instruction) {
  instructions.push_back(instruction);
  return instructions.size() - 1;
}

int Plan::lookup_for(const Lookup& lookup) {
  for (size_t number = 0; number < lookups.size(); ++number) {
    const Lookup& known = lookups[number];
    const bool is_same = known.indices.data == lookup.indices.data && known.indices.is_wide == lookup.indices.is_wide;
    if (is_same && known.step == lookup.step && known.length == lookup.length) {
      return number;
    }
  }
  lookups.push_back(lookup);
  return lookups.size() - 1;
}

Lookup Plan::by_index(const Value& index, int64_t length) const {
  return {index.indices(), index.extent.count() != 1, length};
}

int Plan::computed(int step) {
  if (made_[step] < 0) {
    made_[step] = compute(step);
  }
  return made_[step];
}

int Plan::compute(int number) {
  const Step& step = call_.steps[number];
  const Value& value = call_.values[number];
  switch (step.verb) {
    case Verb::kInput:
      return add(loading(number));
    case Verb::kGather:
      return call_.steps[step.operands[1]].verb == Verb::kIndices ? gather(number) : add(loading(number));
    case Verb::kSample:
      return sample(number);
    case Verb::kMatMul:
      return multiply(number);
    case Verb::kTranspose:
      return transpose(number);
    case Verb::kReshape:
      return computed(step.operands[0]);
    case Verb::kExpand:
      return spread(step.operands[0], value.extent);
    case Verb::kApply:
      return apply(number);
    case Verb::kFold:
      return fold(number);
    default:
      return cut_or_join(number);
  }
}

// For an input, or a gather of one row for each edge.
Instruction Plan::loading(int number) {
  const bool is_input = call_.steps[number].verb == Verb::kInput;
  const Value& source = is_input ? call_.values[number] : call_.operand(number, 0);
  Instruction made = {Action::kLoad};
  made.width = source.extent.width();
  made.data = source.data;
  made.type = source.type;
  made.lookup =
      lookup_for(is_input ? own_row(source.extent) : by_index(call_.operand(number, 1), source.extent.count()));
  return made;
}

int Plan::gather(int number) {
  const Value& table = call_.operand(number, 0);
  const Value& positions = call_.operand(number, 1);
  Instruction made = {Action::kGather};
  made.count = positions.extent.width();
  made.inner = table.extent.width();
  made.width = made.count * made.inner;
  made.data = table.data;
  made.type = table.type;
  made.lookup = lookup_for(own_row(positions.extent));
  made.among = {positions.indices(), 1, table.extent.count()};
  return add(made);
}

int Plan::sample(int number) {
  const Value& maps = call_.operand(number, 0);
  Instruction made = {Action::kSample};
  made.operands[0] = computed(call_.steps[number].operands[2]);
  made.count = call_.operand(number, 2).extent.width() / 2;
  made.inner = maps.extent.sizes[3];
  made.width = made.count * made.inner;
  made.data = maps.data;
  made.lookup = lookup_for(by_index(call_.operand(number, 1), maps.extent.count()));
  made.sampling = call_.sampling(number);
  return add(made);
}

int Plan::multiply(int number) {
  const Extent& rows = call_.operand(number, 0).extent;
  const Extent& matrix = call_.operand(number, 1).extent;
  const int second = call_.steps[number].operands[1];
  const Step& source = call_.steps[second];
  const bool is_gathered = source.verb == Verb::kGather && call_.steps[source.operands[1]].verb == Verb::kIndex;
  Instruction made = source.verb == Verb::kInput || is_gathered ? loading(second) : Instruction{};
  if (made.type != call_.type || matrix.sizes[2] < habits_.in_place_columns) {
    made = {};
    made.operands[1] = computed(second);
    instructions[made.operands[1]].is_overrun |= matrix.sizes[2] < habits_.in_place_columns;
  }
  made.action = Action::kMatMul;
  made.operands[0] = computed(call_.steps[number].operands[0]);
  made.outer = rows.product(1, rows.rank - 1);
  made.count = matrix.sizes[1];
  made.inner = matrix.sizes[2];
  made.width = made.outer * made.inner;
  return add(made);
}

// Each axis of the result in turn moves past those that are still before it.
int Plan::transpose(int number) {
  const Step& step = call_.steps[number];
  Extent extent = call_.operand(number, 0).extent;
  int64_t axes[kMostAxes] = {0, 1, 2, 3, 4};
  int made = computed(step.operands[0]);
  for (int to = 1; to < extent.rank; ++to) {
    const int from = std::find(axes, axes + kMostAxes, step.numbers[to - 1]) - axes;
    Instruction swapping = {Action::kSwap, {}, {made, -1, -1}, int(extent.width())};
    swapping.outer = extent.product(1, to);
    swapping.count = extent.product(to, from);
    swapping.across = extent.sizes[from];
    swapping.inner = extent.product(from + 1, extent.rank);
    if (swapping.count != 1 && swapping.across != 1) {
      made = add(swapping);
    }
    std::rotate(axes + to, axes + from, axes + from + 1);
    std::rotate(extent.sizes + to, extent.sizes + from, extent.sizes + from + 1);
  }
  return made;
}

int Plan::apply(int number) {
  const Step& step = call_.steps[number];
  const Extent& whole = call_.values[number].extent;
  Instruction applying = {Action::kApply, step.function};
  applying.width = whole.width();
  for (int place = 0; place < step.operand_count; ++place) {
    const Value& operand = call_.operand(number, place);
    if (operand.data && operand.extent.count() == 1 && operand.extent.width() == 1) {
      Instruction single = {Action::kNumber};
      single.data = operand.data;
      single.type = operand.type;
      applying.operands[place] = add(single);
    } else {
      applying.operands[place] = spread(step.operands[place], whole);
    }
  }
  return add(applying);
}

// One instruction for each run of axes that broadcast, from the last.
int Plan::spread(int step, const Extent& whole) {
  const Extent& own = call_.values[step].extent;
  int made = computed(step);
  for (int end = whole.rank; end > 1;) {
    int first = end;
    while (first > 1 && own.size(first - 1) == 1) {
      --first;
    }
    if (whole.product(first, end) != 1) {
      Instruction spreading = {Action::kSpread, {}, {made, -1, -1}};
      spreading.outer = own.product(1, first);
      spreading.count = whole.product(first, end);
      spreading.inner = whole.product(end, whole.rank);
      spreading.width = spreading.outer * spreading.count * spreading.inner;
      made = add(spreading);
    }
    end = first - 1;
  }
  return made;
}

// Whether a step applies this function, and is read only so often.
bool Plan::is_only_for(int step, Function function, int readers) const {
  return call_.steps[step].verb == Verb::kApply && call_.steps[step].function == function && readers_[step] == readers;
}

bool Plan::comes_from_a_link(int step) const {
  const Step& own = call_.steps[step];
  return own.verb == Verb::kReshape ? comes_from_a_link(own.operands[0])
                                    : own.verb == Verb::kApply && is_link(own.function);
}

int Plan::fold(int number) {
  const Extent& own = call_.operand(number, 0).extent;
  const int axis = call_.steps[number].numbers[0], terms = call_.steps[number].operands[0];
  Instruction made = {Action::kFold};
  made.op = call_.steps[number].manner.op;
  made.outer = own.product(1, axis);
  made.count = own.sizes[axis];
  made.inner = own.product(axis + 1, own.rank);
  made.width = made.outer * made.inner;
  const int* pair = call_.steps[terms].operands;
  const bool takes_a_summand = made.op == Operator::kSum && made.inner == 1;
  if (takes_a_summand && is_only_for(terms, Function::mul)) {
    const bool is_a_distance = pair[0] == pair[1] && is_only_for(pair[0], Function::sub, 2);
    made.summand = is_a_distance ? Summand::kSquaredDifference : Summand::kProduct;
    if (is_a_distance) {
      pair = call_.steps[pair[0]].operands;
    }
  } else if (takes_a_summand && is_only_for(terms, Function::abs) && is_only_for(pair[0], Function::sub)) {
    made.summand = Summand::kAbsoluteDifference;
    pair = call_.steps[pair[0]].operands;
  }
  const bool may_follow_a_chain = made.summand != Summand::kFirst && made.count >= habits_.chained_width;
  if (may_follow_a_chain && (comes_from_a_link(pair[0]) || comes_from_a_link(pair[1]))) {
    made.summand = Summand::kFirst;  // the summand's steps lengthen that chain instead
  }
  made.operands[0] = made.summand == Summand::kFirst ? computed(terms) : spread(pair[0], own);
  made.operands[1] = made.summand == Summand::kFirst ? made.operands[0] : spread(pair[1], own);
  return add(made);
}

int Plan::cut_or_join(int number) {
  const Step& step = call_.steps[number];
  const Extent& own = call_.operand(number, 0).extent;
  const int axis = step.numbers[0], first = step.operands[0], after = own.product(axis + 1, own.rank);
  Instruction made = {step.verb == Verb::kJoin ? Action::kJoin : Action::kSlice};
  made.width = call_.values[number].extent.width();
  made.outer = own.product(1, axis);
  made.count = own.sizes[axis] * after;
  made.operands[0] = computed(first);
  if (step.verb == Verb::kJoin) {
    made.inner = call_.operand(number, 1).extent.sizes[axis] * after;
    made.operands[1] = computed(step.operands[1]);
  } else {
    made.inner = std::min(step.numbers[1], own.sizes[axis]) * after;
  }
  return add(made);
}

// Beside a reduction the edges may come in any order, so each must look up its own row.
void Plan::store(int number, bool is_in_order) {
  const Reduction& result = call_.values[number].result;
  Instruction last = {Action::kStore, {}, {computed(call_.steps[number].operands[0]), -1, -1}, int(result.width)};
  last.stored = result.result;
  if (!is_in_order) {
    last.lookup = lookup_for(own_row(call_.values[number].extent));
  }
  add(last);
}

void Plan::reduce(int number) {
  const Reduction& result = call_.values[number].result;
  const int terms = call_.steps[number].operands[2];
  Instruction last = {Action::kReduce};
  last.width = result.width;
  last.reduction = reductions.size();
  reductions.push_back(result);
  last.lookup = lookup_for(by_index(call_.operand(number, 1), result.length));

  const bool may_be_scaled = result.op == Operator::kSum && is_only_for(terms, Function::mul);
  for (int place = 0; may_be_scaled && place < 2 && last.operands[0] < 0; ++place) {
    const Extent& whole = call_.values[terms].extent;
    const int64_t run = scaled_run(call_.operand(terms, place).extent, whole);
    if (run < kShortestScaledRun) {
      continue;
    }
    last.operands[1] = computed(call_.steps[terms].operands[place]);
    last.operands[0] = spread(call_.steps[terms].operands[1 - place], whole);
    last.outer = result.width / run;
    last.inner = run;
  }
  if (last.operands[0] < 0) {
    last.operands[0] = computed(terms);
    last.inner = result.width;
  }
  add(last);
}

bool Plan::is_wide_link(const Instruction& made) const {
  if (made.action != Action::kApply || !is_link(made.function) || made.width < habits_.chained_width) {
    return false;
  }
  // A chain takes whole pieces of that width. A series is too dear to compute for a third more elements.
  const int64_t computed = divided_up(made.width, habits_.chained_width) * habits_.chained_width;
  return !is_long(made.function) || 3 * computed < 4 * int64_t(made.width);
}

bool Plan::may_end_a_chain(const Instruction& made) const {
  if (made.action == Action::kFold) {
    const bool is_a_plain_sum = made.op == Operator::kSum && made.summand == Summand::kFirst;
    return is_a_plain_sum && made.inner == 1 && made.count >= habits_.chained_width;
  }
  const bool is_plain_result =
      made.action == Action::kStore ? made.lookup < 0 : made.action == Action::kReduce && made.operands[1] < 0;
  return is_wide_link(made) || (is_plain_result && made.width >= habits_.chained_width);
}

void Plan::hoist() {
  for (Instruction& made : instructions) {
    made.is_invariant = !made.is_result() && (made.lookup < 0 || !lookups[made.lookup].step);
    for (const int operand : made.operands) {
      made.is_invariant &= operand < 0 || instructions[operand].is_invariant;
    }
  }
}

// Each instruction holds at most one of its operands.
void Plan::join_chains() {
  constexpr int kNone = -1, kSeveral = -2;
  std::vector<int> only_reader(instructions.size(), kNone);
  for (int number = 0; number < int(instructions.size()); ++number) {
    for (const int operand : instructions[number].operands) {
      if (operand < 0 || only_reader[operand] == number) {
        continue;
      }
      only_reader[operand] = only_reader[operand] == kNone ? number : kSeveral;
    }
  }
  for (const Instruction& reader : instructions) {
    if (!may_end_a_chain(reader)) {
      continue;
    }
    for (const int operand : reader.operands) {
      if (operand < 0 || only_reader[operand] == kSeveral || !is_wide_link(instructions[operand])) {
        continue;
      }
      if (instructions[operand].is_invariant != reader.is_invariant) {
        continue;
      }
      instructions[operand].is_held = true;
      break;
    }
  }
}

// A register is used again for rows of its width, once its last reader has run. A number keeps its own, and so
// does whatever is invariant.
void Plan::assign_registers() {
  std::vector<int> last_reader(instructions.size()), busy_until;
  for (int number = instructions.size() - 1; number >= 0; --number) {
    const int turn = instructions[number].is_held ? last_reader[number] : number;  // a chain runs at its end
    for (const int operand : instructions[number].operands) {
      if (operand >= 0) {
        last_reader[operand] = std::max(last_reader[operand], turn);
      }
    }
  }
  for (int number = 0; number < int(instructions.size()); ++number) {
    Instruction& made = instructions[number];
    const bool is_in_place =
        made.action == Action::kLoad && made.type == call_.type && made.width >= habits_.in_place_width;
    if ((is_in_place && !made.is_overrun) || made.is_held || made.is_result()) {
      continue;
    }
    const bool keeps_its_own = made.action == Action::kNumber || made.is_invariant;
    const int free_from = number + (habits_.overwrites && made.action == Action::kApply);
    size_t slot = keeps_its_own ? registers_.size() : 0;
    while (slot < registers_.size() && (registers_[slot].width != made.width || busy_until[slot] >= free_from)) {
      ++slot;
    }
    if (slot == registers_.size()) {
      registers_.push_back({made.width, has_one_row(made)});
      busy_until.push_back(0);
    }
    made.slot = slot;
    busy_until[slot] = keeps_its_own ? INT32_MAX : last_reader[number];
  }
}

}  // namespace onnx_ops
