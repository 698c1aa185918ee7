// ReduceRows on CUDA. A thread takes a few columns of a few neighbouring terms, reduces those that share a destination,
// and hands each total over by an atomic instruction. Unlike a program, it needs no compiling and suits any width.
#include "cuda/terms.cuh"
#include "cuda/totals.cuh"

namespace onnx_ops {
namespace {

template <Operator op, class T, class Row, int columns>
struct Accumulate {
  Problem p;
  Count* counts;

  __device__ void operator()(int64_t number) const {
    const int64_t packs = p.width / columns, first = number / packs * kTermsAtOnce, column = number % packs * columns;
    const Terms<T, Row, columns> terms(p, first, p.terms, column);
    Pack<T, columns> total;
    int64_t held = -1, count = 0;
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
    for (int member = 0; member < kTermsAtOnce; ++member) {
      const int64_t destination = terms.has(member) ? from_front(p.keys[first + member], p.length) : -1;
      if (destination < 0) {
        continue;
      }
      if (destination != held) {
        release();
        held = destination;
        count = 0;
      }
      for (int at = 0; at < columns; ++at) {
        const T value = terms.value(member, at);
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

    constexpr int kColumns = kColumnsInAPack<T>;
    const int64_t runs = divided_up(p.terms, kTermsAtOnce);
    if (has_whole_packs<T>(p)) {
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

void reduce_rows_on_cuda(const Problem& problem, Context& context) {
  if (!problem.is_empty()) {
    run_as<Reducer>(problem, context);
  }
}

}  // namespace onnx_ops
