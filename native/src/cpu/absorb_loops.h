// The loops of absorb.h. Each type of rows has a file that compiles them, so that the cores can share that work.
#pragma once

#include <algorithm>

#include "cpu/absorb.h"
#include "cpu/vectors.h"

namespace onnx_ops {

enum class Scaling { kNone, kByHead, kByElement };

template <class Element>
ON_BOTH void fetch(const Element* first, int64_t count) {
  const uintptr_t last = reinterpret_cast<uintptr_t>(first + count - 1);
  ONE_AT_A_TIME
  for (uintptr_t line = reinterpret_cast<uintptr_t>(first) & -kLineBytes; line <= last; line += kLineBytes) {
    fetch_line(reinterpret_cast<const void*>(line));
  }
}

// Cuts a row into tiles of fixed lengths, within its heads.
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
      ONE_AT_A_TIME
      for (; column + 64 <= end; column += 64) {
        visit(Length<64>(), column, head);
      }
      if (column == end) {
        continue;
      }
      if (run_ & 32) {
        visit(Length<32>(), column, head);
        column += 32;
      }
      if (run_ & 16) {
        visit(Length<16>(), column, head);
        column += 16;
      }
      if (column == end) {
        continue;
      }
      if (run_ & 8) {
        visit(Length<8>(), column, head);
        column += 8;
      }
      if (run_ & 4) {
        visit(Length<4>(), column, head);
        column += 4;
      }
      if (run_ & 2) {
        visit(Length<2>(), column, head);
        column += 2;
      }
      if (run_ & 1) {
        visit(Length<1>(), column, head);
      }
    }
  }

 private:
  const int64_t heads_, run_;
};

template <Operator op, Scaling scaling, int length, class T, class Row>
ON_BOTH void absorb_tile(T* __restrict tile, const Row* row, const T* scale, int64_t column, int64_t head) {
  const T factor = scaling == Scaling::kByHead ? scale[head] : 1;
#pragma omp simd
  for (int64_t at = 0; at < length; ++at) {
    T value = row[column + at];
    if (scaling != Scaling::kNone) {
      value *= scaling == Scaling::kByHead ? factor : scale[column + at];
    }
    tile[at] = combined<op>(tile[at], value);
  }
}

template <Operator op, Scaling scaling, class T, class Row>
void absorb_terms(const Problem& p, const Term<T, Row>* terms, int64_t count) {
  const Tiles<scaling> tiles(p);
  const int64_t fetched = std::min<int64_t>(p.width, 1024 / sizeof(Row));
  with_widest_vectors([=]() INLINED {
    for (int64_t at = 0; at < count; ++at) {
      const Term<T, Row> term = terms[at], coming = terms[at + kAhead];
      fetch(coming.row, fetched);
      if (scaling == Scaling::kByHead) {
        __builtin_prefetch(coming.scale);
      }
      if (scaling == Scaling::kByElement) {
        fetch(coming.scale, fetched);
      }
      tiles.each([&](auto length, int64_t column, int64_t head) INLINED {
        absorb_tile<op, scaling, length>(term.total + column, term.row, term.scale, column, head);
      });
    }
  });
}

// One tile of a run, by way of registers.
template <Operator op, Scaling scaling, int length, class T, class Row>
ON_BOTH void absorb_run(Run<T> run, const Row* const* rows, const T* scale, int64_t scale_step, int64_t column,
                        int64_t head) {
  T tile[length];  // Copying it, or filling it with +0, would be compiled to a pass through memory.
#pragma omp simd
  for (int at = 0; at < length; ++at) {
    tile[at] = op == Operator::kSum ? T(-0.0) : identity<op, T>();
  }
  ONE_AT_A_TIME
  for (int64_t term = 0; term < run.count; ++term) {
    for (int at = 0; at < length; at += kLineBytes / sizeof(Row)) {
      fetch_line(rows[term + kAhead] + column + at);
    }
    absorb_tile<op, scaling, length>(tile, rows[term], scale + term * scale_step, column, head);
  }
#pragma omp simd
  for (int at = 0; at < length; ++at) {
    run.total[column + at] = combined<op>(run.total[column + at], tile[at]);
  }
}

template <Operator op, Scaling scaling, class T, class Row>
void absorb_runs(const Problem& p, const Run<T>* runs, int64_t count, const Row* const* rows, const T* scale) {
  const Tiles<scaling> tiles(p);
  const int64_t scale_step = p.scale_step;
  with_widest_vectors([=]() INLINED {
    for (int64_t at = 0, first = 0; at < count; first += runs[at++].count) {
      tiles.each([&](auto length, int64_t column, int64_t head) INLINED {
        absorb_run<op, scaling, length>(runs[at], rows + first, scale + first * scale_step, scale_step, column, head);
      });
    }
  });
}

template <Operator op, class T, class Row>
Absorber<T, Row> absorber_by_scaling(const Problem& p) {
  if (!p.is_scaled) {
    return {absorb_terms<op, Scaling::kNone>, absorb_runs<op, Scaling::kNone>};
  }
  if (p.heads == p.width) {
    return {absorb_terms<op, Scaling::kByElement>, absorb_runs<op, Scaling::kByElement>};
  }
  return {absorb_terms<op, Scaling::kByHead>, absorb_runs<op, Scaling::kByHead>};
}

template <class T, class Row>
Absorber<T, Row> Absorber<T, Row>::of(const Problem& p) {
  if (p.op == Operator::kSum) {
    return absorber_by_scaling<Operator::kSum, T, Row>(p);
  }
  if (p.op == Operator::kMax) {
    return absorber_by_scaling<Operator::kMax, T, Row>(p);
  }
  return absorber_by_scaling<Operator::kMin, T, Row>(p);
}

}  // namespace onnx_ops
