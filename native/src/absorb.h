// The CPU's inner loop: whole rows into their totals, with the widest vectors that the processor has.
#pragma once

#include <algorithm>

#include "reduce.h"

namespace onnx_ops {

template <class T, class Row>
struct Term {
  T* total;
  const Row* row;
  const T* scale;
};

enum class Scaling { kNone, kByHead, kByElement };

template <Operator op, class T, class Row>
class Absorb {
 public:
  using Terms = const Term<T, Row>*;
  using Loop = void (*)(const Problem&, Terms, int count, int known);

  // How many terms ahead a row is asked for. Rows come in random order, which no processor foresees.
  static constexpr int kAhead = 16;

  // A loop that absorbs the first `count` terms, and may look ahead to the `known` ones.
  static Loop fastest() {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw")) return with_avx512;
    if (__builtin_cpu_supports("avx2")) return with_avx2;
#endif
    return plainly;
  }

 private:
#ifdef __x86_64__
  __attribute__((target("avx512f,avx512bw"))) static void with_avx512(const Problem& p, Terms terms, int n, int known) {
    any(p, terms, n, known);
  }
  __attribute__((target("avx2"))) static void with_avx2(const Problem& p, Terms terms, int n, int known) {
    any(p, terms, n, known);
  }
#endif
  static void plainly(const Problem& p, Terms terms, int n, int known) { any(p, terms, n, known); }

  static ON_BOTH void any(const Problem& p, Terms terms, int count, int known) {
    if (!p.is_scaled) return all<Scaling::kNone>(terms, count, known, 1, p.width);
    if (p.heads == p.width) return all<Scaling::kByElement>(terms, count, known, 1, p.width);
    all<Scaling::kByHead>(terms, count, known, p.heads, p.width / p.heads);
  }

  template <Scaling scaling>
  static ON_BOTH void all(Terms terms, int count, int known, int64_t heads, int64_t run) {
    const int64_t fetched = std::min<int64_t>(heads * run, 1024 / sizeof(Row));
    for (int at = 0; at < count; ++at) {
      const Term<T, Row>&term = terms[at], &coming = terms[std::min(at + kAhead, known - 1)];
      fetch(coming.row, fetched);
      if (scaling != Scaling::kNone) fetch(coming.scale, scaling == Scaling::kByElement ? fetched : 1);
      for (int64_t head = 0; head < (scaling == Scaling::kByHead ? heads : 1); ++head) {
        const T factor = scaling == Scaling::kByHead ? term.scale[head] : 1;
        int64_t column = head * run;
        const int64_t end = column + run;
        for (; column + 16 <= end; column += 16) some<scaling, 16>(term, column, factor);
        if (column == end) continue;
        if (run & 8) some<scaling, 8>(term, column, factor), column += 8;
        if (run & 4) some<scaling, 4>(term, column, factor), column += 4;
        if (run & 2) some<scaling, 2>(term, column, factor), column += 2;
        if (run & 1) some<scaling, 1>(term, column, factor);
      }
    }
  }

  template <class Element>
  static ON_BOTH void fetch(const Element* first, int64_t count) {
    for (int64_t at = 0; at < count; at += 64 / sizeof(Element)) __builtin_prefetch(first + at);
    __builtin_prefetch(first + count - 1);
  }

  // A loop of fixed length becomes a few vector instructions, with no set-up.
  template <Scaling scaling, int count>
  static ON_BOTH void some(const Term<T, Row> term, int64_t column, T factor) {
#pragma omp simd
    for (int64_t at = 0; at < count; ++at) {
      T value = term.row[column + at];
      if (scaling != Scaling::kNone) value *= scaling == Scaling::kByHead ? factor : term.scale[column + at];
      term.total[column + at] = combined<op>(term.total[column + at], value);
    }
  }
};

}  // namespace onnx_ops
