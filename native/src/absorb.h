// The CPU's inner loop: whole rows into their totals, with the widest vectors that the processor has.
#pragma once

#include <algorithm>

#include "reduce.h"

#define INLINED __attribute__((always_inline))

namespace onnx_ops {

#ifdef __x86_64__
template <class Body>
__attribute__((target("avx512f,avx512bw"))) void with_avx512(Body body) {
  body();
}

template <class Body>
__attribute__((target("avx2"))) void with_avx2(Body body) {
  body();
}
#endif

// `body` and all that it calls must be INLINED, so that they are compiled for each kind of processor.
template <class Body>
void with_widest_vectors(Body body) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw")) return with_avx512(body);
  if (__builtin_cpu_supports("avx2")) return with_avx2(body);
#endif
  body();
}

template <class T, class Row>
struct Term {
  T* total;
  const Row* row;
  const T* scale;
};

enum class Scaling { kNone, kByHead, kByElement };

// Rows come in random order, which no processor foresees. So each is asked for, and absorbed some terms later.
template <Operator op, class T, class Row, Scaling scaling>
class Absorber {
 public:
  static constexpr uint64_t kAhead = 32;
  using Waiting = Term<T, Row>[kAhead];

  ON_BOTH Absorber(const Problem& p, Waiting& waiting)
      : heads_(scaling == Scaling::kByHead ? p.heads : 1),
        run_(p.width / heads_),
        fetched_(std::min<int64_t>(p.width, 1024 / sizeof(Row))),
        waiting_(waiting) {}

  ON_BOTH void take(const Term<T, Row> term) {
    fetch(term.row, fetched_);
    if (scaling == Scaling::kByHead) __builtin_prefetch(term.scale);
    if (scaling == Scaling::kByElement) fetch(term.scale, fetched_);
    Term<T, Row>& slot = waiting_[taken_ % kAhead];
    if (taken_++ >= kAhead) absorb(slot);
    slot = term;
  }

  ON_BOTH void drain() const {
    for (uint64_t at = taken_ - std::min(taken_, kAhead); at < taken_; ++at) absorb(waiting_[at % kAhead]);
  }

 private:
  // Into the second-level cache, which can wait for several times as many lines as the first.
  template <class Element>
  static ON_BOTH void fetch(const Element* first, int64_t count) {
    constexpr uintptr_t kLine = 64;
    const uintptr_t last = reinterpret_cast<uintptr_t>(first + count - 1);
    for (uintptr_t line = reinterpret_cast<uintptr_t>(first) & -kLine; line <= last; line += kLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
    }
  }

  ON_BOTH void absorb(const Term<T, Row> term) const {
    for (int64_t head = 0; head < (scaling == Scaling::kByHead ? heads_ : 1); ++head) {
      const T factor = scaling == Scaling::kByHead ? term.scale[head] : 1;
      int64_t column = head * run_;
      const int64_t end = column + run_;
      for (; column + 64 <= end; column += 64) some<64>(term, column, factor);
      if (column == end) continue;
      if (run_ & 32) some<32>(term, column, factor), column += 32;
      if (run_ & 16) some<16>(term, column, factor), column += 16;
      if (column == end) continue;
      if (run_ & 8) some<8>(term, column, factor), column += 8;
      if (run_ & 4) some<4>(term, column, factor), column += 4;
      if (run_ & 2) some<2>(term, column, factor), column += 2;
      if (run_ & 1) some<1>(term, column, factor);
    }
  }

  // A loop of fixed length becomes a few vector instructions, with no set-up.
  template <int count>
  static ON_BOTH void some(const Term<T, Row> term, int64_t column, T factor) {
#pragma omp simd
    for (int64_t at = 0; at < count; ++at) {
      T value = term.row[column + at];
      if (scaling != Scaling::kNone) value *= scaling == Scaling::kByHead ? factor : term.scale[column + at];
      term.total[column + at] = combined<op>(term.total[column + at], value);
    }
  }

  const int64_t heads_, run_, fetched_;
  Term<T, Row>* const waiting_;
  uint64_t taken_ = 0;
};

}  // namespace onnx_ops
