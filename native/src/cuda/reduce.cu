// ReduceRows and ReduceGroups on CUDA. A thread takes a few columns of a few neighbouring terms, reduces those that
// share a destination, and hands each total over by an atomic instruction. A term with a bad index is left out.
#include "cuda/totals.cuh"
#include "ops/reduce.h"

namespace onnx_ops {
namespace {

constexpr int64_t kRun = 8;  // terms for each thread

template <Operator op, class T, class Row, int columns>
struct Accumulate {
  Problem p;
  Count* counts;

  __device__ void operator()(int64_t number) const {
    const int64_t packs = p.width / columns, first = number / packs * kRun, column = number % packs * columns;
    const int64_t head = column / (p.width / p.heads), head_step = p.heads == p.width;
    // All the rows are asked for first, so that their ways through memory overlap.
    Pack<Row, columns> rows[kRun];
    bool has_row[kRun];
#pragma unroll
    for (int member = 0; member < kRun; ++member) {
      const int64_t source = first + member < p.terms ? from_front(p.source(first + member), p.row_count) : -1;
      has_row[member] = source >= 0;
      const Row* const row = static_cast<const Row*>(p.rows) + source * p.width + column;
      rows[member] = source >= 0 ? *reinterpret_cast<const Pack<Row, columns>*>(row) : Pack<Row, columns>{};
    }
    Pack<T, columns> total;
    int64_t held = -1, count = 0, group = p.has_groups() ? p.group_of(first) : 0;
    auto release = [&] {
      if (!count) {
        return;
      }
      hand_over<op>(static_cast<T*>(p.result) + held * p.width + column, total);
      if (!column) {
        count_terms(p, counts, held, count);
      }
    };
#pragma unroll
    for (int member = 0; member < kRun; ++member) {
      if (!has_row[member]) {
        continue;
      }
      const int64_t term = first + member;
      if (p.has_groups() && p.keys[group + 1] <= term) {
        group = p.group_of(term);
      }
      const int64_t destination = !p.has_groups() ? from_front(p.keys[term], p.length)
                                  : p.keys[group] <= term && term < p.keys[group + 1] ? group
                                                                                      : -1;
      if (destination < 0) {
        continue;
      }
      if (destination != held) {
        release();
        held = destination;
        count = 0;
      }
      for (int at = 0; at < columns; ++at) {
        T value = rows[member].values[at];
        if (p.is_scaled) {
          value *= static_cast<const T*>(p.scale)[term * p.scale_step + head + at * head_step];
        }
        total.values[at] = count ? combined<op>(total.values[at], value) : value;
      }
      ++count;
    }
    release();
  }
};

template <Operator op, class T, class Row>
struct Reducer {
  static void run(const Problem& p, Context& context) {
    Scratch<Count> counts(context, p.device, p.needs_counts() ? p.length : 0);
    begin<T>(context, p, counts.data());

    constexpr int kColumns = 16 / sizeof(T);
    const int64_t runs = divided_up(p.terms, kRun);
    const bool is_aligned = (reinterpret_cast<uintptr_t>(p.rows) | reinterpret_cast<uintptr_t>(p.result)) % 16 == 0;
    if (is_aligned && (p.heads == p.width ? p.width : p.width / p.heads) % kColumns == 0) {
      launch(context, runs * (p.width / kColumns), Accumulate<op, T, Row, kColumns>{p, counts.data()});
    } else {
      launch(context, runs * p.width, Accumulate<op, T, Row, 1>{p, counts.data()});
    }
    if (p.needs_counts()) {
      launch(context, p.length * p.width, Finish<T>{p, counts.data()});
    }
  }
};

}  // namespace

void reduce_on_cuda(const Problem& problem, Context& context) {
  if (!problem.is_empty()) {
    run_as<Reducer>(problem, context);
  }
}

}  // namespace onnx_ops
