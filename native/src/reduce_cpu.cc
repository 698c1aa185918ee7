// ReduceRows and ReduceGroups on the CPU.
//
// The result is cut into blocks of rows that fit in a core's cache, and the terms are dealt out to their blocks, in
// order. A task then reduces one block. A block that draws a large share of the terms, as a hub does, is shared by
// several tasks, whose totals are merged in order. No cut depends on the number of threads, so no bit does.
#include <algorithm>
#include <cstdio>
#include <optional>
#include <utility>

#include "absorb.h"
#include "vectors.h"

namespace onnx_ops {
namespace {

constexpr int64_t kBlockBytes = 1 << 17;
constexpr int64_t kFewestBlocks = 32, kMostBlocks = 1024;
constexpr int64_t kSmallestTask = 1 << 15;  // elements
constexpr int64_t kMostShares = 32;
constexpr int64_t kStretch = 256;  // the terms whose rows are looked up at a time
// Rows this short cost less than dealing them out, unless they scatter over a result far beyond the cache.
constexpr int64_t kShortRow = 4, kShortRowsBlockBytes = 1 << 22;

__attribute__((noinline, cold)) int64_t wrapped(Context& context, const char* kind, int64_t position, int64_t length) {
  if (from_front(position, length) >= 0) return position + length;
  if (context.has_failed()) return 0;
  char message[120];
  snprintf(message, sizeof message, "%s %lld is out of data bounds: there are %lld rows", kind,
           static_cast<long long>(position), static_cast<long long>(length));
  context.fail(message);
  return 0;
}

// A position counted from the front. One that is out of range fails the run, which goes on with position 0.
ON_BOTH int64_t checked(Context& context, const char* kind, int64_t position, int64_t length) {
  const bool is_plain = static_cast<uint64_t>(position) < static_cast<uint64_t>(length);
  return is_plain ? position : wrapped(context, kind, position, length);
}

void check_bounds(const Problem& p, Context& context) {
  bool is_ordered = p.keys[0] >= 0 && p.keys[p.length] <= p.terms;
  for (int64_t group = 0; group < p.length; ++group) is_ordered &= p.keys[group] <= p.keys[group + 1];
  REQUIRE(is_ordered, "a bound is out of data bounds: they must ascend, and stay within the terms");
}

// The reduction checks each index as it uses it. These are the ones that it will not come to.
void check_unused_indices(const Problem& p, Context& context) {
  auto check_sources = [&](int64_t first, int64_t last) {
    for (; first < std::min(last, p.source_count); ++first) checked(context, "source", p.sources[first], p.row_count);
  };
  if (p.is_empty() || p.source_count == 1) {
    check_sources(0, p.source_count);
  } else if (p.has_groups()) {
    check_sources(0, p.keys[0]);
    check_sources(p.keys[p.length], p.source_count);
  }
  if (!p.is_empty() || p.has_groups()) return;
  for (int64_t term = 0; term < p.terms; ++term) checked(context, "destination", p.keys[term], p.length);
}

template <Operator op, class T, class Row>
class Reducer {
 public:
  static void run(const Problem& problem, Context& context) {
    Reducer reducer(problem, context);
    REQUIRE(problem.row_count <= INT64_MAX >> reducer.shift_, "there are too many rows");
    reducer.find_terms();
    if (!context.has_failed()) reducer.reduce();
  }

 private:
  // A term that has been dealt out. A single factor travels with it, which spares a cache miss.
  struct Dealt {
    uint64_t source_and_row;
    union {
      int64_t term;
      T factor;
    };
  };

  struct Task {
    int64_t block, first, last;  // of the terms, as they came or as dealt out
    int64_t spare;               // which spare totals it fills, or -1 for the result itself
    bool is_alone;
  };

  Reducer(const Problem& problem, Context& context) : p_(problem), context_(context) {
    const int64_t row_bytes = p_.width * sizeof(T);
    const bool is_dense = p_.width <= kShortRow && p_.length <= 4 * p_.terms;
    const bool is_whole = p_.length * row_bytes <= (is_dense ? kShortRowsBlockBytes : kBlockBytes);
    int64_t rows = std::min(kBlockBytes / row_bytes, p_.length / kFewestBlocks);
    rows = is_whole && !p_.has_groups() ? 2 * p_.length : std::max(rows, p_.length / kMostBlocks);
    if (p_.has_groups() && (p_.terms + p_.length) * p_.width < kSmallestTask) rows = 2 * p_.length;
    while (int64_t(2) << shift_ <= rows) ++shift_;
    blocks_ = divided_up(p_.length, int64_t(1) << shift_);
  }

  int64_t first_row(int64_t block) const { return std::min(block << shift_, p_.length); }

  void find_terms() {
    bounds_.resize(blocks_ + 1);
    if (p_.has_groups()) {
      for (int64_t block = 0; block <= blocks_; ++block) bounds_[block] = p_.keys[first_row(block)];
    } else if (blocks_ == 1) {
      bounds_[1] = p_.terms;
    } else {
      deal();
    }
  }

  // A counting sort of the terms by block.
  void deal() {
    const int64_t step = std::max<int64_t>(1 << 14, divided_up(p_.terms, 64)), chunks = divided_up(p_.terms, step);
    std::vector<int64_t> places(chunks * blocks_);
    std::vector<std::pair<int64_t, int64_t>> spans(chunks);  // the first and last block of a chunk that is in order
    in_parallel(context_, chunks, [&](int64_t chunk) {
      const Problem p = p_;  // copies stay in registers while memory is written
      const int64_t shift = shift_, first = chunk * step, last = std::min(first + step, p.terms);
      int64_t counts[2 * kMostBlocks + 2] = {}, before = 0;
      bool is_ordered = true;
      for (int64_t term = first; term < last; ++term) {
        const int64_t block = checked(context_, "destination", p.keys[term], p.length) >> shift;
        ++counts[block], is_ordered &= block >= before, before = block;
      }
      std::copy_n(counts, blocks_, &places[chunk * blocks_]);
      spans[chunk] = {is_ordered ? from_front(p.keys[first], p.length) >> shift : -1, before};
    });
    for (int64_t block = 0, place = 0; block < blocks_; bounds_[++block] = place) {
      for (int64_t chunk = 0; chunk < chunks; ++chunk) place += std::exchange(places[chunk * blocks_ + block], place);
    }
    bool is_ordered = true;
    for (int64_t chunk = 0; chunk < chunks; ++chunk)
      is_ordered &= spans[chunk].first >= (chunk ? spans[chunk - 1].second : 0);
    if (is_ordered || context_.has_failed()) return;

    Dealt* const dealt = dealt_.emplace(context_, p_.device, p_.terms).data();
    in_parallel(context_, chunks, [&](int64_t chunk) {
      const Problem p = p_;
      const int64_t shift = shift_, mask = (int64_t(1) << shift) - 1, last = std::min((chunk + 1) * step, p.terms);
      Dealt* next[2 * kMostBlocks + 2];
      for (int64_t block = 0; block < blocks_; ++block) next[block] = dealt + places[chunk * blocks_ + block];
      for (int64_t term = chunk * step; term < last; ++term) {
        const int64_t destination = from_front(p.keys[term], p.length);
        Dealt* entry = next[destination >> shift]++;
        __builtin_prefetch(entry + 4, 1);
        entry->source_and_row =
            checked(context_, "source", p.source(term), p.row_count) << shift | (destination & mask);
        if (p.is_scaled && p.heads == 1) {
          entry->factor = static_cast<const T*>(p.scale)[term * p.scale_step];
        } else {
          entry->term = term;
        }
      }
    });
  }

  // Calls `visit(the row within the block, the source, the scale)` for each of a task's terms.
  template <class Visit>
  ON_BOTH void each_term(const Task task, Visit visit) const {
    const Problem p = p_;
    const T* const scale = static_cast<const T*>(p.scale);
    const int64_t shift = shift_, base = first_row(task.block);
    if (dealt_) {
      const bool has_factor = p.is_scaled && p.heads == 1;
      for (const Dealt *entry = dealt_->data() + task.first, *end = dealt_->data() + task.last; entry < end; ++entry) {
        __builtin_prefetch(std::min(entry + 256, end), 0, 2);
        visit(entry->source_and_row & ((int64_t(1) << shift) - 1), entry->source_and_row >> shift,
              has_factor ? &entry->factor : scale + entry->term * p.scale_step);
      }
      return;
    }
    if (!p.has_groups() && !p.is_gathered && p.keys.is_wide) {  // a bare scatter, in a loop with nothing to decide
      const int64_t* const destinations = static_cast<const int64_t*>(p.keys.data);
      for (int64_t term = task.first; term < task.last; ++term) {
        visit(checked(context_, "destination", destinations[term], p.length) - base, term * p.source_step,
              scale + term * p.scale_step);
      }
      return;
    }
    int64_t row = p.has_groups() ? p.group_of(task.first) : 0;
    for (int64_t term = task.first; term < task.last; ++term) {
      if (p.has_groups()) {
        while (p.keys[row + 1] <= term) ++row;
      } else {
        row = checked(context_, "destination", p.keys[term], p.length);
      }
      visit(row - base, checked(context_, "source", p.source(term), p.row_count), scale + term * p.scale_step);
    }
  }

  void reduce() {
    const int64_t rows = first_row(1);
    // A further task must repay the totals that it clears and that are merged.
    const int64_t share = std::max({p_.terms / kMostShares, 4 * rows, kSmallestTask / p_.width, int64_t(1)});
    std::vector<Task> tasks;
    std::vector<size_t> shared;
    int64_t spares = 0;
    for (int64_t block = 0; block < blocks_; ++block) {
      const int64_t first = bounds_[block], last = bounds_[block + 1];
      const int64_t count = std::max<int64_t>((last - first) / share, 1), step = (last - first) / count;
      if (count > 1) shared.push_back(tasks.size());
      for (int64_t part = 0; part < count; ++part) {
        const int64_t end = part + 1 < count ? first + (part + 1) * step : last;
        tasks.push_back({block, first + part * step, end, part ? spares++ : -1, count == 1});
      }
    }
    Scratch<T> spare_totals(context_, p_.device, spares * rows * p_.width);
    Scratch<int64_t> all_counts(context_, p_.device, p_.needs_counts() ? p_.length + spares * rows : 0);
    auto totals = [&](const Task& task) {
      if (task.spare < 0) return static_cast<T*>(p_.result) + first_row(task.block) * p_.width;
      return spare_totals.data() + task.spare * rows * p_.width;
    };
    auto counts = [&](const Task& task) -> int64_t* {
      if (!p_.needs_counts()) return nullptr;
      return all_counts.data() + (task.spare < 0 ? first_row(task.block) : p_.length + task.spare * rows);
    };

    in_parallel(context_, tasks.size(), [&](int64_t number) {
      const Task& task = tasks[number];
      accumulate(task, totals(task), counts(task));
      if (task.is_alone) finish(task.block, totals(task), counts(task));
    });
    in_parallel(context_, shared.size(), [&](int64_t number) {
      const Task& lead = tasks[shared[number]];
      for (size_t other = shared[number] + 1; other < tasks.size() && tasks[other].spare >= 0; ++other) {
        merge<op>(totals(lead), totals(tasks[other]), height(lead.block) * p_.width);
        if (p_.needs_counts()) merge<Operator::kSum>(counts(lead), counts(tasks[other]), height(lead.block));
      }
      finish(lead.block, totals(lead), counts(lead));
    });
  }

  int64_t height(int64_t block) const { return first_row(block + 1) - first_row(block); }

  template <Operator by, class Number>
  static void merge(Number* totals, const Number* others, int64_t count) {
    for (int64_t at = 0; at < count; ++at) totals[at] = combined<by>(totals[at], others[at]);
  }

  void accumulate(const Task& task, T* totals, int64_t* counts) const {
    const int64_t width = p_.width, size = height(task.block) * width;
    if (p_.start == Start::kOnto && task.spare < 0) {
      std::copy_n(static_cast<const T*>(p_.initial) + first_row(task.block) * width, size, totals);
    } else {
      std::fill_n(totals, size, identity<op, T>());
    }
    if (counts) std::fill_n(counts, height(task.block), 0);
    switch (width) {
      case 1:
        return short_rows<1>(task, totals, counts);
      case 2:
        return short_rows<2>(task, totals, counts);
      case 3:
        return short_rows<3>(task, totals, counts);
      case 4:
        return short_rows<4>(task, totals, counts);
      default:
        return p_.has_groups() ? long_rows_in_groups(task, totals) : long_rows(task, totals, counts);
    }
  }

  template <int width>
  void short_rows(const Task& task, T* totals, int64_t* counts) const {
    const Row* const rows = static_cast<const Row*>(p_.rows);
    const bool is_scaled = p_.is_scaled;
    int head[width];
    for (int column = 0; column < width; ++column) head[column] = column * p_.heads / width;
    each_term(task, [&](int64_t row, int64_t source, const T* scale) INLINED {
      if (counts) ++counts[row];
      for (int column = 0; column < width; ++column) {
        const T value = rows[source * width + column];
        T& total = totals[row * width + column];
        total = combined<op>(total, is_scaled ? value * scale[head[column]] : value);
      }
    });
  }

  // The terms are handed over a stretch at a time. The last `kAhead` of each wait for the next.
  void long_rows(const Task& task, T* totals, int64_t* counts) const {
    const auto absorb = Absorber<T, Row>::of(p_).terms;
    const Row* const rows = static_cast<const Row*>(p_.rows);
    const int64_t width = p_.width;
    Term<T, Row> terms[kStretch + 2 * kAhead];
    int64_t held = 0;
    each_term(task, [&](int64_t row, int64_t source, const T* scale) INLINED {
      if (counts) ++counts[row];
      terms[held++] = {totals + row * width, rows + source * width, scale};
      if (held < kStretch + kAhead) return;
      absorb(p_, terms, kStretch);
      std::copy_n(terms + kStretch, kAhead, terms);
      held = kAhead;
    });
    if (!held) return;
    std::fill_n(terms + held, kAhead, terms[held - 1]);
    absorb(p_, terms, held);
  }

  // Groups need no counts.
  void long_rows_in_groups(const Task& task, T* totals) const {
    const Problem p = p_;
    const auto absorb = Absorber<T, Row>::of(p).runs;
    const int64_t base = first_row(task.block);
    const Row* rows[kStretch + kAhead];
    Run<T> runs[kStretch];
    for (int64_t first = task.first, group = p.group_of(first); first < task.last; first += kStretch) {
      const int64_t last = std::min(first + kStretch, task.last);
      for (int64_t at = 0; at < last - first + kAhead; ++at) {
        const int64_t source = p.source(std::min(first + at, task.last - 1));
        rows[at] = static_cast<const Row*>(p.rows) + checked(context_, "source", source, p.row_count) * p.width;
      }
      int64_t count = 0;
      for (int64_t term = first; term < last; term += runs[count++].count) {
        while (p.keys[group + 1] <= term) ++group;
        runs[count] = {totals + (group - base) * p.width, std::min(p.keys[group + 1], last) - term};
      }
      absorb(p_, runs, count, rows, static_cast<const T*>(p.scale) + first * p.scale_step);
    }
  }

  void finish(int64_t block, T* totals, const int64_t* counts) const {
    const Problem p = p_;
    for (int64_t row = 0, rows = counts ? height(block) : 0; row < rows; ++row) {
      const int64_t count = counts[row], first = row * p.width, offset = first_row(block) * p.width;
      if (count && !p.is_mean) continue;
      for (int64_t at = first; at < first + p.width; ++at) totals[at] = p.finished(totals[at], count, offset + at);
    }
  }

  const Problem& p_;
  Context& context_;
  int64_t shift_ = 0, blocks_;   // a block has `1 << shift_` rows
  std::vector<int64_t> bounds_;  // where each block's terms start
  std::optional<Scratch<Dealt>> dealt_;
};

}  // namespace

void reduce_on_cpu(const Problem& problem, Context& context) {
  if (problem.has_groups()) check_bounds(problem, context);
  if (!context.has_failed()) check_unused_indices(problem, context);
  if (!context.has_failed() && !problem.is_empty()) run_as<Reducer>(problem, context);
}

}  // namespace onnx_ops
