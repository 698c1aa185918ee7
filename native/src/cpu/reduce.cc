// ReduceRows and ReduceGroups on the CPU.
#include <optional>

#include "cpu/absorb.h"
#include "cpu/schedule.h"
#include "cpu/vectors.h"

namespace onnx_ops {
namespace {

constexpr int64_t kStretch = 256;  // the terms whose rows are looked up at a time
// Rows this short cost less than dealing them out, unless they scatter over a result far beyond the cache.
constexpr int64_t kShortRow = 4, kShortRowsBlockBytes = 1 << 22;

void check_bounds(const Problem& p, Context& context) {
  bool is_ordered = p.keys[0] >= 0 && p.keys[p.length] <= p.terms;
  for (int64_t group = 0; group < p.length; ++group) {
    is_ordered &= p.keys[group] <= p.keys[group + 1];
  }
  REQUIRE(is_ordered, "a bound is out of data bounds: they must ascend, and stay within the terms");
}

// The reduction checks each index as it uses it. These are the ones that it will not come to.
void check_unused_indices(const Problem& p, Context& context) {
  auto check_sources = [&](int64_t first, int64_t last) {
    for (; first < std::min(last, p.source_count); ++first) {
      checked(context, "source", p.sources[first], p.row_count);
    }
  };
  if (p.is_empty() || p.source_count == 1) {
    check_sources(0, p.source_count);
  } else if (p.has_groups()) {
    check_sources(0, p.keys[0]);
    check_sources(p.keys[p.length], p.source_count);
  }
  if (!p.is_empty() || p.has_groups()) {
    return;
  }
  for (int64_t term = 0; term < p.terms; ++term) {
    checked(context, "destination", p.keys[term], p.length);
  }
}

template <Operator op, class T, class Row>
class Reducer {
 public:
  static void run(const Problem& problem, Context& context) {
    Reducer reducer(problem, context);
    REQUIRE(problem.row_count <= INT64_MAX >> reducer.schedule_.shift, "there are too many rows");
    reducer.find_terms();
    if (context.has_failed()) {
      return;
    }
    reducer.schedule_.cut(problem.width, problem.width);
    run_tasks<T>(context, reducer.schedule_, {problem}, accumulate, &reducer);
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

  Reducer(const Problem& problem, Context& context)
      : p_(problem), context_(context), schedule_(p_.length, p_.width * sizeof(T), stays_whole(p_)) {}

  static bool stays_whole(const Problem& p) {
    if (p.has_groups()) {
      return (p.terms + p.length) * p.width < kSmallestTask;
    }
    const bool is_dense = p.width <= kShortRow && p.length <= 4 * p.terms;
    return p.length * p.width * int64_t(sizeof(T)) <= (is_dense ? kShortRowsBlockBytes : kBlockBytes);
  }

  void find_terms() {
    if (p_.has_groups()) {
      for (int64_t block = 0; block <= schedule_.blocks; ++block) {
        schedule_.bounds[block] = p_.keys[schedule_.first_row(block)];
      }
    } else if (schedule_.count(context_, p_.keys, p_.terms)) {
      deal(dealt_.emplace(context_, p_.device, p_.terms).data());
    }
  }

  void deal(Dealt* dealt) const {
    const auto write = [&](int64_t first, int64_t count, const int64_t* places) {
      const Problem p = p_;  // a copy stays in registers while memory is written
      const int64_t shift = schedule_.shift;
      for (int64_t term = first; term < first + count; ++term) {
        Dealt* const entry = dealt + places[term - first];
        __builtin_prefetch(entry + 4, 1);
        const int64_t source = checked(context_, "source", p.source(term), p.row_count);
        entry->source_and_row = source << shift | (from_front(p.keys[term], p.length) & ((int64_t(1) << shift) - 1));
        if (p.is_scaled && p.heads == 1) {
          entry->factor = static_cast<const T*>(p.scale)[term * p.scale_step];
        } else {
          entry->term = term;
        }
      }
    };
    schedule_.deal(context_, p_.keys, p_.terms, write);
  }

  // Calls `visit(the row within the block, the source, the scale)` for each of a task's terms.
  template <class Visit>
  ON_BOTH void each_term(const Task task, Visit visit) const {
    const Problem p = p_;
    const T* const scale = static_cast<const T*>(p.scale);
    const int64_t shift = schedule_.shift, base = schedule_.first_row(task.block);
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
        while (p.keys[row + 1] <= term) {
          ++row;
        }
      } else {
        row = checked(context_, "destination", p.keys[term], p.length);
      }
      visit(row - base, checked(context_, "source", p.source(term), p.row_count), scale + term * p.scale_step);
    }
  }

  static void accumulate(const void* self, const Task& task, const Totals<T>* totals) {
    const Reducer& reducer = *static_cast<const Reducer*>(self);
    with_short_length(reducer.p_.width, [&](auto known) {
      if constexpr (known != 0) {
        reducer.template short_rows<known>(task, totals->sums, totals->counts);
      } else if (reducer.p_.has_groups()) {
        reducer.long_rows_in_groups(task, totals->sums);
      } else {
        reducer.long_rows(task, totals->sums, totals->counts);
      }
    });
  }

  template <int width>
  void short_rows(const Task& task, T* totals, int64_t* counts) const {
    const Row* const rows = static_cast<const Row*>(p_.rows);
    const bool is_scaled = p_.is_scaled;
    int head[width];
    for (int column = 0; column < width; ++column) {
      head[column] = column * p_.heads / width;
    }
    each_term(task, [&](int64_t row, int64_t source, const T* scale) INLINED {
      if (counts) {
        ++counts[row];
      }
      T* const total = totals + row * width;
      T values[width];  // apart from the totals, so that a row can be one vector
      for (int column = 0; column < width; ++column) {
        values[column] = rows[source * width + column];
      }
      for (int column = 0; is_scaled && column < width; ++column) {
        values[column] *= scale[head[column]];
      }
      for (int column = 0; column < width; ++column) {
        values[column] = combined<op>(total[column], values[column]);
      }
      memcpy(total, values, sizeof values);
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
      if (counts) {
        ++counts[row];
      }
      terms[held++] = {totals + row * width, rows + source * width, scale};
      if (held < kStretch + kAhead) {
        return;
      }
      absorb(p_, terms, kStretch);
      std::copy_n(terms + kStretch, kAhead, terms);
      held = kAhead;
    });
    if (!held) {
      return;
    }
    std::fill_n(terms + held, kAhead, terms[held - 1]);
    absorb(p_, terms, held);
  }

  // Groups need no counts.
  void long_rows_in_groups(const Task& task, T* totals) const {
    const Problem p = p_;
    const auto absorb = Absorber<T, Row>::of(p).runs;
    const int64_t base = schedule_.first_row(task.block);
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
        while (p.keys[group + 1] <= term) {
          ++group;
        }
        runs[count] = {totals + (group - base) * p.width, std::min(p.keys[group + 1], last) - term};
      }
      absorb(p_, runs, count, rows, static_cast<const T*>(p.scale) + first * p.scale_step);
    }
  }

  const Problem& p_;
  Context& context_;
  Schedule schedule_;
  std::optional<Scratch<Dealt>> dealt_;
};

}  // namespace

void reduce_on_cpu(const Problem& problem, Context& context) {
  if (problem.has_groups()) {
    check_bounds(problem, context);
  }
  if (!context.has_failed()) {
    check_unused_indices(problem, context);
  }
  if (!context.has_failed() && !problem.is_empty()) {
    run_as<Reducer>(problem, context);
  }
}

}  // namespace onnx_ops
