#include "program/program.h"

#include <algorithm>

namespace onnx_ops {
namespace {

struct Grammar {
  const char* word;
  int format;  // that added it
  Verb verb;
  int operands, fewest_numbers, most_numbers;
  Operator op = {};
  Function function = {};
};

constexpr Grammar kGrammar[] = {{"input", 2, Verb::kInput, 0, 1, 1},
                                {"index", 2, Verb::kIndex, 0, 0, 1},
                                {"indices", 3, Verb::kIndices, 0, 0, 0},
                                {"shape", 2, Verb::kShape, 0, 1, 1},
                                {"gather", 2, Verb::kGather, 2, 0, 0},
                                {"sample", 3, Verb::kSample, 3, 2, 2},
                                {"reshape", 2, Verb::kReshape, 1, 0, kMostAxes - 1},
                                {"expand", 2, Verb::kExpand, 1, 1, kMostAxes - 1},
                                {"transpose", 3, Verb::kTranspose, 1, 1, kMostAxes - 1},
                                {"slice", 2, Verb::kSlice, 1, 3, 3},
                                {"join", 2, Verb::kJoin, 2, 1, 1},
                                {"sum", 2, Verb::kFold, 1, 1, 1, Operator::kSum},
                                {"amax", 3, Verb::kFold, 1, 1, 1, Operator::kMax},
                                {"amin", 3, Verb::kFold, 1, 1, 1, Operator::kMin},
                                {"matmul", 3, Verb::kMatMul, 2, 0, 0},
                                {"store", 2, Verb::kStore, 1, 0, 0},
#define ONNX_OPS_ENTRY(name, operands, format, ...) {#name, format, Verb::kApply, operands, 0, 0, {}, Function::name},
                                ONNX_OPS_FOR_EACH_FUNCTION(ONNX_OPS_ENTRY)
#undef ONNX_OPS_ENTRY
};
constexpr Grammar kReducing = {"", 2, Verb::kReduce, 3, 0, 0};
constexpr int64_t kLargestNumber = (int64_t(1) << 31) - 1;

// One line of the text. Single spaces part its words.
class Line {
 public:
  Line(const char* first, const char* end) : at_(first), end_(end) {}

  bool is_done() const { return at_ == end_; }

  // Takes the next word if it is these two parts.
  bool takes(const char* stem, const char* ending = "") {
    const size_t one = strlen(stem), other = strlen(ending), length = std::find(at_, end_, ' ') - at_;
    const bool matches = length == one + other && !memcmp(at_, stem, one) && !memcmp(at_ + one, ending, other);
    if (matches) {
      at_ += length;
    }
    return matches;
  }

  bool takes_number(int64_t* number) {
    if (is_done() || *at_++ != ' ') {
      return false;
    }
    const bool is_negative = !is_done() && *at_ == '-';
    const char* const first = at_ += is_negative;
    for (*number = 0; !is_done() && *at_ >= '0' && *at_ <= '9' && *number <= kLargestNumber; ++at_) {
      *number = 10 * *number + (*at_ - '0');
    }
    const bool is_valid = at_ != first && *number <= kLargestNumber;
    *number = is_negative ? -*number : *number;
    return is_valid;
  }

 private:
  const char *at_, *const end_;
};

const Grammar* read_word(Line& line, Step& step) {
  for (const Grammar& entry : kGrammar) {
    if (!line.takes(entry.word)) {
      continue;
    }
    step.manner.op = entry.op;
    return &entry;
  }
  for (const NamedManner& named : manners()) {
    if (named.manner.has_groups() || !line.takes(named.reduction, named.start)) {
      continue;
    }
    step.manner = named.manner;
    return &kReducing;
  }
  return nullptr;
}

const char* read_step(Line line, int64_t earlier, int format, Step& step) {
  const Grammar* const grammar = read_word(line, step);
  if (!grammar || grammar->format > format) {
    return "its word is unknown";
  }
  step.verb = grammar->verb;
  step.function = grammar->function;
  for (int64_t number; step.operand_count < grammar->operands; step.operands[step.operand_count++] = number) {
    if (!line.takes_number(&number) || number < 0 || number >= earlier) {
      return "an operand is no earlier step";
    }
  }
  while (!line.is_done() && step.number_count < grammar->most_numbers) {
    if (!line.takes_number(&step.numbers[step.number_count++])) {
      return "a number is malformed";
    }
  }
  return line.is_done() && step.number_count >= grammar->fewest_numbers ? nullptr
                                                                        : "it has too many or too few numbers";
}

bool has_valid_numbers(const Step& step) {
  const int64_t* const numbers = step.numbers;
  auto all = [&](auto is_valid) { return std::all_of(numbers, numbers + step.number_count, is_valid); };
  switch (step.verb) {
    case Verb::kInput:
      return numbers[0] >= 0 && numbers[0] <= kMostAxes;
    case Verb::kIndex:
      return numbers[0] >= 0;
    case Verb::kShape:
      return numbers[0] >= 1 && numbers[0] <= kMostAxes;
    case Verb::kReshape:
      return all([](int64_t size) { return size && size > -kMostAxes; });
    case Verb::kSample:
      return all([](int64_t flag) { return flag == 0 || flag == 1; });
    case Verb::kTranspose:
      return all([&](int64_t axis) {
        return axis >= 1 && axis <= step.number_count && std::count(numbers, numbers + step.number_count, axis) == 1;
      });
    case Verb::kSlice:
      return numbers[0] >= 1 && numbers[1] >= 0 && numbers[2] >= numbers[1];
    default:
      return all([](int64_t number) { return number >= 1; });
  }
}

bool has_valid_operands(const Step& step, const std::vector<Step>& steps) {
  auto verb = [&](int place) { return steps[step.operands[place]].verb; };
  auto holds_numbers = [&](int place) {
    const Step& operand = steps[step.operands[place]];
    return !operand.is_index() && operand.verb != Verb::kShape && !operand.is_result();
  };
  if (step.verb == Verb::kGather) {
    return verb(0) == Verb::kInput && steps[step.operands[1]].is_index();
  }
  if (step.verb == Verb::kSample) {
    return verb(0) == Verb::kInput && verb(1) == Verb::kIndex && holds_numbers(2);
  }
  if (step.verb == Verb::kReduce) {
    const Verb start = step.manner.start == Start::kZeros ? Verb::kShape : Verb::kInput;
    return verb(0) == start && verb(1) == Verb::kIndex && holds_numbers(2);
  }
  for (int place = 0; place < step.operand_count; ++place) {
    if (!holds_numbers(place)) {
      return false;
    }
  }
  return true;
}

const char* fault_of_the_whole(const std::vector<Step>& steps, int format) {
  bool is_used[kMostSteps] = {};
  int results = 0, stores = 0;
  for (size_t number = steps.size(); number--;) {
    const Step& step = steps[number];
    if (!is_used[number] && !step.is_result()) {
      return "an earlier step is not used";
    }
    for (int place = 0; place < step.operand_count; ++place) {
      is_used[step.operands[place]] = true;
    }
    results += step.is_result();
    stores += step.verb == Verb::kStore;
  }
  if (format == 2 && stores && results > 1) {
    return "in this format, a store must be the only result";
  }
  return results >= 1 && results <= kMostResults ? nullptr : "it must have 1 to 8 results";
}

}  // namespace

const char* Program::read(const char* text, size_t length, int format) {
  for (const char *at = text, *const end = text + length; at < end;) {
    if (steps.size() == kMostSteps) {
      return "a program may have only 128 steps";
    }
    const char* const line_end = std::find(at, end, '\n');
    Step step = {};
    if (const char* fault = read_step(Line(at, line_end), steps.size(), format, step)) {
      return fault;
    }
    if (!has_valid_numbers(step)) {
      return "a number is out of range";
    }
    if (!has_valid_operands(step, steps)) {
      return "an operand is of the wrong kind";
    }
    steps.push_back(step);
    at = line_end + (line_end < end);
  }
  return fault_of_the_whole(steps, format);
}

}  // namespace onnx_ops
