// Running a plan on one thread of the CPU, in tiles of edges whose registers stay in the first-level cache.
#pragma once

#include "cpu/chain.h"
#include "cpu/dense.h"
#include "cpu/tile.h"
#include "cpu/vectors.h"

namespace onnx_ops {

constexpr int64_t kRegisterBytes = 1 << 15, kShortestTile = 16, kLongestTile = 1024;

// The position that each of a plan's lookups gives for each of some edges.
struct Records {
  const uint32_t* first;
  int64_t lookup_step;

  Positions of(int lookup) const { return first + lookup * lookup_step; }
};

// It returns whether all were in range as they stand.
template <class Index>
bool copy_plain_positions(const Index* indices, int64_t count, uint64_t length, uint32_t* positions) {
  int64_t strays = 0;
  with_widest_vectors([=, &strays]() INLINED {
    uint64_t signs = 0;
#pragma omp simd reduction(| : signs)
    for (int64_t at = 0; at < count; ++at) {
      const uint64_t position = int64_t(indices[at]);
      positions[at] = position;
      signs |= position | (length - 1 - position);
    }
    strays = signs >> 63;
  });
  return !strays;
}

inline void write_positions(Context& context, Lookup lookup, int64_t first, int64_t count, uint32_t* positions) {
  auto copy_from = [&](auto* indices) {
    return copy_plain_positions(indices + first, count, lookup.length, positions);
  };
  if (!lookup.indices.data) {
    const uint32_t step = lookup.step, start = first * step;
#pragma omp simd
    for (int at = 0; at < int(count); ++at) {
      positions[at] = start + at * step;
    }
    return;
  }
  if (lookup.step && lookup.indices.with_data(copy_from)) {
    return;
  }
  for (int64_t at = 0; at < count; ++at) {
    positions[at] = checked(context, "index", lookup[first + at], lookup.length);
  }
}

// Each instruction costs some time to start, so a very short tile is worse than one in the second-level cache.
inline int64_t longest_tile(int64_t bytes_for_an_edge) {
  const int64_t shortest = std::clamp<int64_t>(kBlockBytes / bytes_for_an_edge, 1, kShortestTile);
  return std::clamp(kRegisterBytes / bytes_for_an_edge, shortest, kLongestTile);
}

// A product takes blocks of up to 8 rows.
inline int64_t whole_tile(int64_t longest, int64_t edges) {
  const int64_t tile = std::min(edges, longest >= kShortestTile ? longest / 8 * 8 : longest);
  return divided_up(tile, kAbreast) * kAbreast;
}

inline int64_t most_gathered_rows(const Plan& plan) {
  int64_t most = 0;
  for (const Instruction& step : plan.instructions) {
    if (step.action == Action::kGather) {
      most = std::max<int64_t>(most, step.count);
    }
  }
  return most;
}

template <class T>
constexpr Type kTypeOf = sizeof(T) == sizeof(double) ? kDouble : kFloat;

// The registers of one task.
template <class T>
class Machine {
 public:
  Machine(Context& context, const Plan& plan, int64_t edges, const Totals<T>* totals)
      : context_(context),
        plan_(plan),
        totals_(totals),
        tile_(whole_tile(longest_tile(plan.footprint() * sizeof(T)), edges)),
        places_(plan.places(tile_, kSlack<T>)),
        registers_(context, plan.device, places_.back()),
        starts_(context, plan.device, (places_.size() + plan.instructions.size()) * (tile_ + kEdgesPast)),
        gathered_(context, plan.device, tile_ * most_gathered_rows(plan) + kEdgesPast) {
    if (context.has_failed()) {
      return;
    }
    std::fill_n(registers_.data(), places_.back(), T(0));  // the slack is computed on too, and some numbers are slow
    for (const Instruction& step : plan.instructions) {
      if (step.slot < 0) {
        continue;
      }
      const T** const starts = starts_of(step);
      const int64_t apart = plan.has_one_row(step) ? 0 : step.width;
      for (int64_t edge = 0; edge < tile_; ++edge) {
        starts[edge] = filled_by(step) + edge * apart;
      }
      if (step.action == Action::kNumber) {
        std::fill_n(filled_by(step), kLanes<T>, number_at<T>(step.data, step.type, 0));
      }
    }
  }

  // For edges in their own order.
  void run(int64_t first, int64_t last) {
    const int64_t stretch = kLongestTile / tile_ * tile_, room = stretch + kEdgesPast;
    std::vector<uint32_t> positions(room * plan_.lookups.size());
    for (; first < last && !context_.has_failed(); first += stretch) {
      for (size_t lookup = 0; lookup < plan_.lookups.size(); ++lookup) {
        write_positions(context_, plan_.lookups[lookup], first, std::min(room, last - first),
                        &positions[lookup * room]);
      }
      run({positions.data(), room}, first, std::min(first + stretch, last));
    }
  }

  // The records start with that of `first`, and go on for `kEdgesPast` past `last`.
  void run(Records records, int64_t first, int64_t last) {
    for (records_ = records; first < last && !context_.has_failed(); first += tile_) {
      for (const Instruction& step : plan_.instructions) {
        if (step.is_invariant && has_invariants_) {
          continue;
        }
        execute(step, first, step.slot >= 0 && plan_.has_one_row(step) ? 1 : std::min(tile_, last - first));
      }
      has_invariants_ = true;
      records_.first += tile_;
    }
  }

 private:
  T* filled_by(const Instruction& step) const { return registers_.data() + places_[step.slot]; }

  Positions positions_of(const Instruction& step) const { return records_.of(step.lookup); }

  const T** starts_of(const Instruction& step) const {
    return step.slot < 0 ? starts_in_place(step) : starts_.data() + step.slot * (tile_ + kEdgesPast);
  }

  // Of the rows that an instruction reads where they lie.
  const T** starts_in_place(const Instruction& step) const {
    return starts_.data() + (places_.size() + (&step - plan_.instructions.data())) * (tile_ + kEdgesPast);
  }

  // Whether its tile can be taken as one long row.
  bool is_flat(const Instruction& step) const { return step.slot >= 0 && !plan_.has_one_row(step); }

  Rows<T> rows_of(const Instruction& step) const {
    const T* const* const starts = starts_of(step);
    const bool is_scattered = step.slot < 0 && !step.is_invariant;
    return {starts, starts + is_scattered * kEdgesAhead, step.action == Action::kNumber ? 0 : -1};
  }

  void find_rows(const Instruction& step, uint32_t width, int64_t edges) const {
    const T** __restrict const starts = starts_in_place(step);
    const T* const table = static_cast<const T*>(step.data);
    const Positions positions = positions_of(step);
    const int64_t count = edges + kEdgesPast;
    with_widest_vectors([=]() INLINED {
#pragma omp simd
      for (int64_t edge = 0; edge < count; ++edge)
        starts[edge] = table + uint64_t(positions[edge]) * width;
    });
  }

  void execute(const Instruction& step, int64_t first, int64_t edges) const {
    if (step.action == Action::kGather) {
      find_neighbours(step, edges);  // an index is checked even if its rows are empty
    }
    if (!step.width || step.is_held || context_.has_failed()) {
      return;
    }
    if (step.action == Action::kReduce) {
      count_terms(positions_of(step), totals_[step.reduction], edges);
    }
    if (ends_a_chain(step)) {
      return run_chain(step, first, edges);
    }
    Rows<T> operands[3];
    bool is_flat = true;
    for (int place = 0; place < 3 && step.operands[place] >= 0; ++place) {
      const Instruction& operand = plan_.instructions[step.operands[place]];
      operands[place] = rows_of(operand);
      is_flat &= this->is_flat(operand);
    }
    switch (step.action) {
      case Action::kNumber:
        return;
      case Action::kLoad:
        if (step.slot < 0) {
          return find_rows(step, step.width, edges);
        }
        return load(step, edges);
      case Action::kApply:
        return Loops<T>::apply(step, operands, is_flat, filled_by(step), edges);
      case Action::kSpread:
        return Loops<T>::spread(step, operands[0], is_flat, filled_by(step), edges);
      case Action::kGather:
        return Loops<T>::gather(step, gathered_.data(), filled_by(step), edges);
      case Action::kSample:
        return sample(step, operands[0], positions_of(step), filled_by(step), edges);
      case Action::kMatMul:
        return multiply_by_matrix(step, operands, edges);
      case Action::kSwap:
        return Loops<T>::swap(step, operands[0], filled_by(step), edges);
      case Action::kFold:
        return Loops<T>::fold(step, operands, is_flat, filled_by(step), edges);
      case Action::kSlice:
      case Action::kJoin:
        return cut_or_join(step, operands, edges);
      case Action::kStore:
        return store(step, operands[0], is_flat, first, edges);
      case Action::kReduce:
        return Loops<T>::reduce(step, plan_.reductions[step.reduction].op, operands, positions_of(step),
                                totals_[step.reduction], edges);
    }
  }

  // The edges' own numbers ascend, so the first and the last tell whether their rows lie side by side.
  void load(const Instruction& step, int64_t edges) const {
    const Positions positions = positions_of(step);
    const bool are_own = !plan_.lookups[step.lookup].indices.data;
    if (are_own && step.type == kTypeOf<T> && positions[edges - 1] - positions[0] == edges - 1) {
      const T* const first = static_cast<const T*>(step.data) + int64_t(positions[0]) * step.width;
      std::copy_n(first, edges * step.width, filled_by(step));
      return;
    }
    Loops<T>::load(step, positions, filled_by(step), edges);
  }

  void find_neighbours(const Instruction& step, int64_t edges) const {
    const Positions rows = positions_of(step);
    const int64_t count = step.count;
    for (int64_t edge = 0; edge < edges;) {
      int64_t end = edge + 1;
      while (end < edges && rows[end] == rows[end - 1] + 1) {
        ++end;
      }
      write_positions(context_, step.among, rows[edge] * count, (end - edge) * count, gathered_.data() + edge * count);
      edge = end;
    }
    std::fill_n(gathered_.data() + edges * count, kEdgesPast, 0);
  }

  void multiply_by_matrix(const Instruction& step, const Rows<T>* operands, int64_t edges) const {
    if (step.operands[1] >= 0) {
      const bool is_shared = plan_.instructions[step.operands[1]].is_invariant;
      return multiply(step, operands[0], operands[1].starts, is_shared, filled_by(step), edges);
    }
    find_rows(step, step.count * step.inner, edges);
    multiply(step, operands[0], starts_in_place(step), !plan_.lookups[step.lookup].step, filled_by(step), edges);
  }

  static void count_terms(Positions destinations, Totals<T> totals, int64_t edges) {
    for (int64_t edge = 0; totals.counts && edge < edges; ++edge) {
      ++totals.counts[destinations[edge] - totals.base];
    }
  }

  // A link is also a chain by itself, unless its operands are in registers and so can be taken as one long row.
  bool ends_a_chain(const Instruction& step) const {
    for (const int number : step.operands) {
      if (number < 0) {
        break;
      }
      const Instruction& operand = plan_.instructions[number];
      if (operand.is_held || (!is_flat(operand) && step.action == Action::kApply && is_link(step.function))) {
        return true;
      }
    }
    return false;
  }

  // Adds the links that lead to an instruction, and its own. It returns the rows that the first one takes.
  Rows<T> add_links(const Instruction& step) const {
    const Instruction& first = plan_.instructions[step.operands[0]];
    const Instruction& second = step.operands[1] < 0 ? first : plan_.instructions[step.operands[1]];
    const bool goes_on_with_first = !second.is_held && first.action != Action::kNumber;
    const Instruction &held = goes_on_with_first ? first : second, &other = goes_on_with_first ? second : first;
    const Rows<T> source = held.is_held ? add_links(held) : rows_of(held);
    if (step.action != Action::kApply) {
      return source;
    }
    const Form with_rows = goes_on_with_first ? Form::kHeldThenRows : Form::kRowsThenHeld;
    const Form with_shared = goes_on_with_first ? Form::kHeldThenShared : Form::kSharedThenHeld;
    const Form form = &other == &held ? Form::kHeldAlone : other.is_invariant ? with_shared : with_rows;
    links_.push_back({code_of(step.function, form), rows_of(other)});
    return source;
  }

  void run_chain(const Instruction& step, int64_t first, int64_t edges) const {
    links_.clear();
    const Chain<T> chain = {add_links(step), links_.data(), links_.data() + links_.size()};
    if (step.action == Action::kFold) {
      return chain.sum(step, filled_by(step), edges);
    }
    if (step.action == Action::kReduce) {
      return chain.reduce(step, plan_.reductions[step.reduction].op, positions_of(step), totals_[step.reduction],
                          edges);
    }
    T* const stored = static_cast<T*>(step.stored);
    chain.fill(step, step.action == Action::kStore ? stored + first * step.width : filled_by(step), edges);
  }

  void cut_or_join(const Instruction& step, const Rows<T>* operands, int64_t edges) const {
    const int64_t length = step.width / step.outer;
    if (step.action == Action::kSlice) {
      return copy_parts(step, 0, operands[0], step.count, step.inner, length, 0, edges);
    }
    copy_parts(step, 0, operands[0], step.count, 0, step.count, 0, edges);
    copy_parts(step, 1, operands[1], step.inner, 0, step.inner, step.count, edges);
  }

  // An operand has `outer` runs for each edge. Of each, `length` elements go `from` one column `to` another.
  void copy_parts(const Instruction& step, int place, Rows<T> rows, int64_t run, int64_t from, int64_t length,
                  int64_t to, int64_t edges) const {
    T* const lines = filled_by(step) + to;
    const int64_t apart = step.width / step.outer;
    if (is_flat(plan_.instructions[step.operands[place]])) {
      return Loops<T>::copy(rows[0] + from, run, length, lines, apart, edges * step.outer);
    }
    for (int64_t part = 0; part < step.outer; ++part) {
      Loops<T>::copy(rows, part * run + from, length, lines + part * apart, step.width, edges);
    }
  }

  void store(const Instruction& step, Rows<T> rows, bool is_flat, int64_t first, int64_t edges) const {
    const int64_t width = step.width;
    T* const stored = static_cast<T*>(step.stored);
    if (step.lookup >= 0) {
      return Loops<T>::scatter(rows, width, stored, positions_of(step), edges);
    }
    Loops<T>::copy(rows, 0, width * (is_flat ? edges : 1), stored + first * width, width, is_flat ? 1 : edges);
  }

  Context& context_;
  const Plan& plan_;
  const Totals<T>* const totals_;
  const int64_t tile_;
  const std::vector<int64_t> places_;
  const Scratch<T> registers_;
  const Scratch<const T*> starts_;    // of the rows of a tile
  const Scratch<uint32_t> gathered_;  // the positions of a tile's neighbours
  bool has_invariants_ = false;
  mutable std::vector<Link<T>> links_;  // of the chain in hand
  Records records_ = {};                // of the tile in hand
};

}  // namespace onnx_ops
