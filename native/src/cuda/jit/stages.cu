#include <algorithm>
#include <bitset>
#include <map>

#include "cuda/jit/stages.h"

namespace onnx_ops {
namespace {

constexpr int64_t kShortFold = 8;                             // terms that one thread adds up where they are needed
constexpr int64_t kCheapToRepeat = 4, kCheapToRecompute = 9;  // instructions
constexpr int64_t kTileElements = 4096;
constexpr int64_t kMostAccumulatorBytes = 256;  // in the registers of one thread

// The free stretches of shared memory are those between the taken ones.
class Arena {
 public:
  int64_t take(int64_t count) {
    count = divided_up(count, 2 * kPack) * 2 * kPack;
    int64_t place = 0;
    for (const auto& [start, end] : taken_) {
      if (start - place >= count) {
        break;
      }
      place = end;
    }
    taken_[place] = place + count;
    peak = std::max(peak, place + count);
    return place;
  }

  void release(int64_t place) { taken_.erase(place); }

  int64_t peak = 0;

 private:
  std::map<int64_t, int64_t> taken_;
};

int64_t padded(int64_t count, int64_t step) { return divided_up(count, step) * step; }

// Of the usual lengths, the longest that needs the least padding.
int64_t chunk_for(int64_t depth) {
  if (depth <= 36) {
    return padded(depth, kPack);
  }
  int64_t best = 32;
  for (int64_t chunk = 28; chunk >= 20; chunk -= kPack) {
    if (padded(depth, chunk) < padded(depth, best)) {
      best = chunk;
    }
  }
  return best;
}

}  // namespace

std::vector<int> computed_places(const Step& step) {
  if (step.verb == Verb::kGather) {
    return {};
  }
  if (step.verb == Verb::kSample || step.verb == Verb::kReduce) {
    return {2};
  }
  std::vector<int> all;
  for (int place = 0; place < step.operand_count; ++place) {
    all.push_back(place);
  }
  return all;
}

std::vector<bool> live_steps(const Call& call, const std::vector<int>& results) {
  std::vector<bool> is_live(call.steps.size());
  for (const int result : results) {
    is_live[result] = true;
  }
  for (int step = call.steps.size() - 1; step >= 0; --step) {
    if (!is_live[step]) {
      continue;
    }
    for (const int place : computed_places(call.steps[step])) {
      is_live[call.steps[step].operands[place]] = true;
    }
  }
  return is_live;
}

Stages::Stages(const Call& call, const std::vector<int>& results, int64_t most_bytes)
    : is_kept(call.steps.size()),
      places(call.steps.size()),
      chunk_places(call.steps.size()),
      call_(call),
      is_live_(live_steps(call, results)),
      last_stage_(call.steps.size()) {
  for (size_t step = 0; step < call.steps.size(); ++step) {
    if (is_live_[step] && !call.values[step].extent.width()) {
      return;
    }
  }
  choose_kept();
  for (size_t step = 0; step < call.steps.size(); ++step) {
    if (!is_live_[step] || !(is_kept[step] || call.steps[step].is_result())) {
      continue;
    }
    steps.push_back(step);
    std::vector<bool> seen(call.steps.size());
    note_reads(step, step, seen);
  }
  const int64_t most_elements = most_bytes / (call.type == kDouble ? 8 : 4);
  for (tile = longest_tile(); tile && !(place_values() && elements <= most_elements);) {
    tile /= 2;
  }
}

bool Stages::is_tiled_product(int step) const {
  if (call_.steps[step].verb != Verb::kMatMul) {
    return false;
  }
  const Extent& matrix = call_.operand(step, 1).extent;
  return matrix.count() == 1 && matrix.sizes[1] > kShortFold && matrix.sizes[2] >= 8 && matrix.sizes[2] <= 512;
}

bool Stages::is_long_fold(int step) const {
  const Step& own = call_.steps[step];
  return own.verb == Verb::kFold && call_.operand(step, 0).extent.sizes[own.numbers[0]] > kShortFold;
}

// The fewest padded columns win, and then the most packs, which spare reads of the rows.
Tiling Stages::tiling(int step) const {
  const Extent& matrix = call_.operand(step, 1).extent;
  Tiling best = {tile * call_.operand(step, 0).extent.width() / matrix.sizes[1], matrix.sizes[1], matrix.sizes[2]};
  for (int64_t across = 32; across >= 1; across /= 2) {
    const int64_t packs = divided_up(best.columns, kPack * across);
    if (best.across && (packs > 3 || across * packs * kPack > best.padded_columns())) {
      continue;
    }
    best.across = across;
    best.packs = packs;
  }
  best.height = divided_up(best.rows, kBlockThreads / best.across);
  best.chunk = chunk_for(best.depth);
  best.apart = best.chunk | kPack;  // an odd number of packs puts neighbouring rows into different banks
  return best;
}

// Whether a step reads each element of an operand several times.
bool Stages::reads_repeatedly(int reader, int place) const {
  const Verb verb = call_.steps[reader].verb;
  if (verb == Verb::kMatMul) {
    return !is_tiled_product(reader);
  }
  const bool may_broadcast = verb == Verb::kApply || verb == Verb::kExpand || verb == Verb::kSample;
  return may_broadcast && call_.values[reader].extent.width() > call_.operand(reader, place).extent.width();
}

int64_t Stages::own_cost(int number) const {
  const Step& step = call_.steps[number];
  if (step.verb == Verb::kApply) {
    return is_long(step.function) || step.function == Function::pow            ? 20
           : step.function == Function::div || step.function == Function::sqrt ? 8
                                                                               : 1;
  }
  return step.verb == Verb::kSample ? 20 : step.verb == Verb::kInput || step.verb == Verb::kGather;
}

// Products and long folds need their threads to work together. Another value is kept if it would be computed again.
void Stages::choose_kept() {
  const int count = call_.steps.size();
  std::vector<std::bitset<kMostSteps>> stages(count);  // that each step goes into
  std::vector<bool> is_repeated(count), is_forked(count);
  for (int step = count - 1; step >= 0; --step) {
    if (!is_live_[step]) {
      continue;
    }
    is_kept[step] = is_tiled_product(step) || is_long_fold(step);
    const bool is_a_stage = is_kept[step] || call_.steps[step].is_result();
    const auto own = is_a_stage ? std::bitset<kMostSteps>().set(step) : stages[step];
    for (const int place : computed_places(call_.steps[step])) {
      const int operand = call_.steps[step].operands[place];
      is_repeated[operand] = is_repeated[operand] || reads_repeatedly(step, place);
      is_forked[operand] = is_forked[operand] || (stages[operand].any() && stages[operand] != own);
      stages[operand] |= own;
    }
  }
  std::vector<int64_t> costs(count);
  for (int step = 0; step < count; ++step) {
    const Step& own = call_.steps[step];
    if (!is_live_[step] || own.is_result()) {
      continue;
    }
    for (const int place : computed_places(own)) {
      costs[step] += costs[own.operands[place]];
    }
    if (own.verb == Verb::kFold) {
      costs[step] *= call_.operand(step, 0).extent.sizes[own.numbers[0]];
    }
    if (own.verb == Verb::kMatMul) {
      costs[step] *= call_.operand(step, 1).extent.sizes[1];
    }
    costs[step] = std::min<int64_t>(costs[step] + own_cost(step), INT32_MAX);
    if ((is_repeated[step] && costs[step] > kCheapToRepeat) || (is_forked[step] && costs[step] > kCheapToRecompute)) {
      is_kept[step] = true;
    }
    if (is_kept[step]) {
      costs[step] = 1;
    }
  }
}

void Stages::note_reads(int step, int stage, std::vector<bool>& seen) {
  for (const int place : computed_places(call_.steps[step])) {
    const int operand = call_.steps[step].operands[place];
    if (is_kept[operand]) {
      last_stage_[operand] = stage;
    } else if (!seen[operand]) {
      seen[operand] = true;
      note_reads(operand, stage, seen);
    }
  }
}

// A product wants about a row for each thread. Otherwise a thread should get a few packs of the widest value.
int64_t Stages::longest_tile() const {
  int64_t widest = 1;
  int64_t most_rows = 0;
  for (size_t step = 0; step < call_.steps.size(); ++step) {
    const Extent& extent = call_.values[step].extent;
    if (!is_live_[step] || extent.count() == 1) {
      continue;
    }
    widest = std::max(widest, extent.width());
    if (is_tiled_product(step)) {
      most_rows = std::max(most_rows, extent.product(1, extent.rank - 1));
    }
  }
  if (most_rows) {
    return std::max<int64_t>(kBlockThreads / most_rows, 1);
  }
  int64_t longest = 1;
  while (longest < 4 * kBlockThreads && longest * widest < kTileElements) {
    longest *= 2;
  }
  return longest;
}

// A product writes its result after it has read all of its operands, so it may overwrite them.
bool Stages::place_values() {
  Arena arena;
  for (const int stage : steps) {
    const int64_t count = tile * call_.values[stage].extent.width();
    if (is_tiled_product(stage)) {
      const Tiling product = tiling(stage);
      if (product.height * product.packs * kPack * (call_.type == kDouble ? 8 : 4) >
          kMostAccumulatorBytes * (tile == 1 ? 2 : 1)) {
        return false;
      }
      chunk_places[stage] = arena.take(product.room());
      arena.release(chunk_places[stage]);
    } else if (is_kept[stage]) {
      places[stage] = arena.take(count);
    }
    for (const int earlier : steps) {
      if (is_kept[earlier] && last_stage_[earlier] == stage) {
        arena.release(places[earlier]);
      }
    }
    if (is_tiled_product(stage)) {
      places[stage] = arena.take(count);
    }
  }
  elements = arena.peak;
  return true;
}

}  // namespace onnx_ops
