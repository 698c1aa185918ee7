// ReduceGroups on the CPU. The terms of a group follow each other, so its totals can stay in vector registers.
#include "cpu/schedule.h"
#include "cpu/vectors.h"
#include "ops/reduce.h"

namespace onnx_ops {
namespace {

constexpr int64_t kStretch = 256;  // the terms whose rows are looked up at a time
// Rows come in random order, which no processor foresees. So each is asked for this many terms before its turn.
constexpr int64_t kAhead = 32;

void check_bounds(const Problem& p, Context& context) {
  bool is_ordered = p.keys[0] >= 0 && p.keys[p.length] <= p.terms;
  for (int64_t group = 0; group < p.length; ++group) {
    is_ordered &= p.keys[group] <= p.keys[group + 1];
  }
  REQUIRE(is_ordered, "a bound is out of data bounds: they must ascend, and stay within the terms");
}

// The reduction checks each source as it uses it. These are the ones that it will not come to.
void check_unused_sources(const Problem& p, Context& context) {
  auto check = [&](int64_t first, int64_t last) {
    for (; first < std::min(last, p.source_count); ++first) {
      checked(context, "source", p.sources[first], p.row_count);
    }
  };
  check(0, p.is_empty() || p.source_count == 1 ? p.source_count : p.keys[0]);
  check(p.keys[p.length], p.source_count);
}

enum class Scaling { kNone, kByHead, kByElement };

// Terms that follow each other and share a total.
template <class T>
struct Run {
  T* total;
  int64_t count;
};

// Cuts the columns from `column` up to `end` into pieces, and calls `visit(a piece's length as a type, its start)`.
template <int longest, class Visit>
ON_BOTH void each_piece(int64_t column, int64_t end, Visit visit) {
  ONE_AT_A_TIME
  for (; column + longest <= end; column += longest) {
    visit(Length<longest>(), column);
  }
  if constexpr (longest > 1) {
    if (column < end) {
      each_piece<longest / 2>(column, end, visit);
    }
  }
}

template <Operator op, Scaling scaling, int length, class T, class Row>
ON_BOTH void reduce_piece(Run<T> run, const Row* const* rows, const T* scale, int64_t scale_step, int64_t column) {
  T piece[length];  // Copying it, or filling it with +0, would be compiled to a pass through memory.
#pragma omp simd
  for (int at = 0; at < length; ++at) {
    piece[at] = op == Operator::kSum ? T(-0.0) : identity<op, T>();
  }
  ONE_AT_A_TIME
  for (int64_t term = 0; term < run.count; ++term, scale += scale_step) {
    for (int at = 0; at < length; at += kLineBytes / sizeof(Row)) {
      fetch_line(rows[term + kAhead] + column + at);
    }
    const Row* const row = rows[term] + column;
    const T factor = scaling == Scaling::kByHead ? *scale : 1;
#pragma omp simd
    for (int at = 0; at < length; ++at) {
      T value = row[at];
      if (scaling != Scaling::kNone) {
        value *= scaling == Scaling::kByHead ? factor : scale[column + at];
      }
      piece[at] = combined<op>(piece[at], value);
    }
  }
#pragma omp simd
  for (int at = 0; at < length; ++at) {
    run.total[column + at] = combined<op>(run.total[column + at], piece[at]);
  }
}

// `rows` goes on for `kAhead` entries past the last run.
template <Operator op, Scaling scaling, class T, class Row>
void reduce_runs(const Problem& p, const Run<T>* runs, int64_t count, const Row* const* rows, const T* scale) {
  const int64_t heads = scaling == Scaling::kByHead ? p.heads : 1, head_width = p.width / heads, step = p.scale_step;
  with_widest_vectors([=]() INLINED {
    for (int64_t at = 0, first = 0; at < count; first += runs[at++].count) {
      for (int64_t head = 0; head < heads; ++head) {
        each_piece<64>(head * head_width, (head + 1) * head_width, [&](auto length, int64_t column) INLINED {
          reduce_piece<op, scaling, length>(runs[at], rows + first, scale + first * step + head, step, column);
        });
      }
    }
  });
}

template <Operator op, class T, class Row>
struct Reducer {
  static void run(const Problem& p, Context& context) {
    Schedule schedule(p.length, p.width * sizeof(T), (p.terms + p.length) * p.width < kSmallestTask);
    for (int64_t block = 0; block <= schedule.blocks; ++block) {
      schedule.bounds[block] = p.keys[schedule.first_row(block)];
    }
    schedule.cut(p.width, p.width);
    const Reducer reducer = {p, context};
    run_tasks<T>(context, schedule, {p}, accumulate, &reducer);
  }

  static void accumulate(const void* self, const Task& task, const Totals<T>* totals) {
    const Problem p = static_cast<const Reducer*>(self)->problem;  // a copy stays in registers while memory is written
    Context& context = static_cast<const Reducer*>(self)->context;
    const auto reduce = !p.is_scaled         ? reduce_runs<op, Scaling::kNone, T, Row>
                        : p.heads == p.width ? reduce_runs<op, Scaling::kByElement, T, Row>
                                             : reduce_runs<op, Scaling::kByHead, T, Row>;
    const Row* rows[kStretch + kAhead];
    Run<T> runs[kStretch];
    for (int64_t first = task.first, group = p.group_of(first); first < task.last; first += kStretch) {
      const int64_t last = std::min(first + kStretch, task.last);
      for (int64_t at = 0; at < last - first + kAhead; ++at) {
        const int64_t source = p.source(std::min(first + at, task.last - 1));
        rows[at] = static_cast<const Row*>(p.rows) + checked(context, "source", source, p.row_count) * p.width;
      }
      int64_t count = 0;
      for (int64_t term = first; term < last; term += runs[count++].count) {
        while (p.keys[group + 1] <= term) {
          ++group;
        }
        runs[count] = {totals->sums + (group - totals->base) * p.width, std::min(p.keys[group + 1], last) - term};
        if (totals->counts) {
          totals->counts[group - totals->base] += runs[count].count;
        }
      }
      reduce(p, runs, count, rows, static_cast<const T*>(p.scale) + first * p.scale_step);
    }
  }

  const Problem& problem;
  Context& context;
};

}  // namespace

void reduce_groups_on_cpu(const Problem& problem, Context& context) {
  check_bounds(problem, context);
  if (!context.has_failed()) {
    check_unused_sources(problem, context);
  }
  if (!context.has_failed() && !problem.is_empty()) {
    run_as<Reducer>(problem, context);
  }
}

}  // namespace onnx_ops
