// The CPU's inner loop: whole rows into their totals, with the widest vectors that the processor has.
#pragma once

#include <algorithm>
#include <type_traits>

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

// Into the second-level cache, which can wait for several times as many lines as the first.
ON_BOTH void fetch_line(const void* address) { __builtin_prefetch(address, 0, 2); }
constexpr int kLineBytes = 64;

// Cuts a row into tiles within its heads. A loop of fixed length becomes a few vector instructions, with no set-up.
template <Scaling scaling>
class Tiles {
 public:
  ON_BOTH explicit Tiles(const Problem& p)
      : heads_(scaling == Scaling::kByHead ? p.heads : 1), run_(p.width / heads_) {}

  // Calls `visit(the tile's length, as a type; its first column; its head)`.
  template <class Visit>
  ON_BOTH void each(Visit visit) const {
    for (int64_t head = 0; head < (scaling == Scaling::kByHead ? heads_ : 1); ++head) {
      int64_t column = head * run_;
      const int64_t end = column + run_;
      for (; column + 64 <= end; column += 64) visit(Length<64>(), column, head);
      if (column == end) continue;
      if (run_ & 32) visit(Length<32>(), column, head), column += 32;
      if (run_ & 16) visit(Length<16>(), column, head), column += 16;
      if (column == end) continue;
      if (run_ & 8) visit(Length<8>(), column, head), column += 8;
      if (run_ & 4) visit(Length<4>(), column, head), column += 4;
      if (run_ & 2) visit(Length<2>(), column, head), column += 2;
      if (run_ & 1) visit(Length<1>(), column, head);
    }
  }

 private:
  template <int length>
  using Length = std::integral_constant<int, length>;

  const int64_t heads_, run_;
};

template <Operator op, Scaling scaling, int length, class T, class Row>
ON_BOTH void absorb_tile(T* tile, const Row* row, const T* scale, int64_t column, int64_t head) {
  const T factor = scaling == Scaling::kByHead ? scale[head] : 1;
#pragma omp simd
  for (int64_t at = 0; at < length; ++at) {
    T value = row[column + at];
    if (scaling != Scaling::kNone) value *= scaling == Scaling::kByHead ? factor : scale[column + at];
    tile[at] = combined<op>(tile[at], value);
  }
}

// Rows come in random order, which no processor foresees. So each is asked for, and absorbed this many terms later.
constexpr uint64_t kAhead = 32;

// Absorbs terms whose totals come in any order.
template <Operator op, class T, class Row, Scaling scaling>
class Absorber {
 public:
  using Waiting = Term<T, Row>[kAhead];

  ON_BOTH Absorber(const Problem& p, Waiting& waiting)
      : tiles_(p), fetched_(std::min<int64_t>(p.width, 1024 / sizeof(Row))), waiting_(waiting) {}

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
  template <class Element>
  static ON_BOTH void fetch(const Element* first, int64_t count) {
    const uintptr_t last = reinterpret_cast<uintptr_t>(first + count - 1);
    for (uintptr_t line = reinterpret_cast<uintptr_t>(first) & -kLineBytes; line <= last; line += kLineBytes) {
      fetch_line(reinterpret_cast<const void*>(line));
    }
  }

  ON_BOTH void absorb(const Term<T, Row> term) const {
    tiles_.each([&](auto length, int64_t column, int64_t head) INLINED {
      absorb_tile<op, scaling, length>(term.total + column, term.row, term.scale, column, head);
    });
  }

  const Tiles<scaling> tiles_;
  const int64_t fetched_;
  Term<T, Row>* const waiting_;
  uint64_t taken_ = 0;
};

// Absorbs terms that share a total, by way of registers. `rows` goes on for `kAhead` past the `count`.
template <Operator op, class T, class Row, Scaling scaling>
ON_BOTH void absorb_run(const Tiles<scaling> tiles, T* total, const Row* const* rows, int64_t count, const T* scale,
                        int64_t scale_step) {
  tiles.each([&](auto length, int64_t column, int64_t head) INLINED {
    T tile[length];  // Copying it, or filling it with +0, would be compiled to a pass through memory.
#pragma omp simd
    for (int at = 0; at < length; ++at) tile[at] = op == Operator::kSum ? T(-0.0) : identity<op, T>();
    for (int64_t term = 0; term < count; ++term) {
      for (int at = 0; at < length; at += kLineBytes / sizeof(Row)) fetch_line(rows[term + kAhead] + column + at);
      absorb_tile<op, scaling, length>(tile, rows[term], scale + term * scale_step, column, head);
    }
#pragma omp simd
    for (int at = 0; at < length; ++at) total[column + at] = combined<op>(total[column + at], tile[at]);
  });
}

}  // namespace onnx_ops
