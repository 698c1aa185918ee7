// The CPU's inner loops, which take whole rows into their totals. They know nothing of how the terms were found.
#pragma once

#include "ops/reduce.h"

namespace onnx_ops {

// Rows come in random order, which no processor foresees. So each is asked for this many terms before its turn.
constexpr int64_t kAhead = 32;

template <class T, class Row>
struct Term {
  T* total;
  const Row* row;
  const T* scale;
};

// Terms that follow each other and share a total.
template <class T>
struct Run {
  T* total;
  int64_t count;
};

// In both, `terms` and `rows` go on for `kAhead` entries past those to absorb.
template <class T, class Row>
struct Absorber {
  void (*terms)(const Problem& p, const Term<T, Row>* terms, int64_t count);
  void (*runs)(const Problem& p, const Run<T>* runs, int64_t count, const Row* const* rows, const T* scale);

  static Absorber of(const Problem& p);
};

}  // namespace onnx_ops
