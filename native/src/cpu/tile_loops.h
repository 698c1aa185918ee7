// The loops of tile.h. Each type has a file that compiles them, so that the cores can share that work.
#pragma once

#include "cpu/tile.h"
#include "cpu/vectors.h"

namespace onnx_ops {

// Calls `visit` with the longest of some lengths that is not above `length`, as a type.
template <int longest, class Visit>
ON_BOTH void with_piece(int64_t length, Visit visit) {
  if constexpr (longest > 1) {
    if (length < longest) {
      return with_piece<longest / 2>(length, visit);
    }
  }
  visit(Length<longest>());
}

// Calls `visit` with how many pieces each turn of a loop along a run may take, as a type.
// For 0 it takes one, and may leave a remainder.
template <class T, class Visit>
void with_stride(int64_t run, Visit visit) {
  if (run && run % (4 * kLanes<T>) == 0) {
    return visit(Length<4>());
  }
  if (run && run % (2 * kLanes<T>) == 0) {
    return visit(Length<2>());
  }
  visit(Length<0>());
}

// Calls `visit` with the start of each whole piece of a run, and returns the end of the last.
template <int stride, class T, class Visit>
ON_BOTH int64_t each_whole_piece(int64_t first, int64_t end, Visit visit) {
  if constexpr (stride > 0) {
    ONE_AT_A_TIME
    do {
      written_out<stride>([&](int piece) INLINED { visit(first + piece * kLanes<T>); });
    } while ((first += stride * kLanes<T>) < end);
  } else {
    ONE_AT_A_TIME
    for (; first + kLanes<T> <= end; first += kLanes<T>) {
      visit(first);
    }
  }
  return first;
}

// These take a fixed number of elements. Only parameters tell the compiler that their tensors do not overlap.
template <int length, class T, class Stored>
ON_BOTH void copy_piece(const Stored* __restrict source, T* __restrict filled) {
#pragma omp simd
  for (int at = 0; at < length; ++at) {
    filled[at] = source[at];
  }
}

template <class F, class T>
ON_BOTH void apply_piece(const T* __restrict a, const T* __restrict b, const T* __restrict c, T* __restrict filled) {
#pragma omp simd
  for (int at = 0; at < kLanes<T>; ++at) {
    filled[at] = F::of(a[at], b[at], c[at]);
  }
}

template <Operator op, bool is_scaled, int length, class T>
ON_BOTH void reduce_piece(const T* __restrict terms, T factor, T* __restrict totals) {
#pragma omp simd
  for (int at = 0; at < length; ++at) {
    totals[at] = combined<op>(totals[at], is_scaled ? terms[at] * factor : terms[at]);
  }
}

// Like Rows, for those that are evenly spaced.
template <class T>
struct Strided {
  T* first;
  int64_t step;

  ON_BOTH T* operator[](int64_t row) const { return first + row * step; }
  ON_BOTH T* coming(int64_t row) const { return (*this)[row]; }
};

// In pieces, of which the last overlaps the one before it.
template <class T, class Source, class Lines>
void copy_rows(Source source, int64_t column, int64_t length, Lines lines, int64_t edges) {
  if (!length) {
    return;
  }
  with_piece<kLanes<T>>(length, [&](auto piece) INLINED {
    with_widest_vectors([=]() INLINED {
      ONE_AT_A_TIME
      for (int64_t edge = 0; edge < edges; ++edge) {
        const auto* const row = source[edge] + column;
        const auto* const coming = source.coming(edge) + column;
        T* const line = lines[edge];
        auto copy_from = [&](int64_t first) INLINED { copy_piece<decltype(piece)::value>(row + first, line + first); };
        if (piece > 4) {
          __builtin_prefetch(coming);
        }
        copy_from(0);
        if constexpr (decltype(piece)::value == kLanes<T>) {
          ONE_AT_A_TIME
          for (int64_t first = piece; first + piece < length; first += piece) {
            fetch_line(coming + first);
            copy_from(first);
          }
        }
        if (length > piece) {
          copy_from(length - piece);
        }
      }
    });
  });
}

template <class T>
void Loops<T>::copy(Rows<T> source, int64_t column, int64_t length, T* lines, int64_t step, int64_t edges) {
  copy_rows<T>(source, column, length, Strided<T>{lines, step}, edges);
}

template <class T>
void Loops<T>::copy(const T* source, int64_t apart, int64_t length, T* lines, int64_t step, int64_t rows) {
  copy_rows<T>(Strided<const T>{source, apart}, 0, length, Strided<T>{lines, step}, rows);
}

// Like Rows, for an input of any type.
template <class Stored>
struct Table {
  Stored* first;
  Positions positions;
  int64_t width;

  ON_BOTH Stored* operator[](int64_t edge) const { return first + int64_t(positions[edge]) * width; }
  ON_BOTH Stored* coming(int64_t edge) const { return (*this)[edge + kEdgesAhead]; }
};

// Of a short row, what one vector can take.
template <int width>
constexpr int kEvenPart = width == 3 ? 2 : width;

template <int width, class T, class Stored>
void load_short_rows(const Stored* table, Positions positions, T* filled, int64_t edges) {
  FOUR_AT_A_TIME
  for (int64_t edge = 0; edge < edges; ++edge, filled += width) {
    const Stored* const row = table + int64_t(positions[edge]) * width;
    copy_piece<kEvenPart<width>>(row, filled);
    copy_piece<width - kEvenPart<width>>(row + kEvenPart<width>, filled + kEvenPart<width>);
  }
}

template <class T>
void Loops<T>::load(const Instruction& step, Positions positions, T* filled, int64_t edges) {
  auto load_as = [&](auto* first) {
    with_short_length(step.width, [&](auto known) {
      if constexpr (known != 0) {
        return load_short_rows<known>(first, positions, filled, edges);
      }
      const Table<std::remove_pointer_t<decltype(first)>> table = {first, positions, step.width};
      copy_rows<T>(table, 0, step.width, Strided<T>{filled, step.width}, edges);
    });
  };
  if (step.type == kHalf) {
    return load_as(static_cast<const Half*>(step.data));
  }
  if (step.type == kBool) {
    return load_as(static_cast<const Flag*>(step.data));
  }
  load_as(static_cast<const T*>(step.data));
}

template <class T>
void Loops<T>::gather(const Instruction& step, Positions positions, T* filled, int64_t edges) {
  Instruction of_one_row = step;
  of_one_row.width = step.inner;
  load(of_one_row, positions, filled, edges * step.count);
}

template <class T>
void Loops<T>::scatter(Rows<T> source, int64_t width, T* tensor, Positions positions, int64_t edges) {
  copy_rows<T>(source, 0, width, Table<T>{tensor, positions, width}, edges);
}

template <class T>
void Loops<T>::swap(const Instruction& step, Rows<T> source, T* filled, int64_t edges) {
  const int64_t count = step.count, across = step.across, inner = step.inner;
  for (int64_t edge = 0; edge < edges; ++edge) {
    for (int64_t block = 0; block < step.outer; ++block) {
      const T* const matrix = source[edge] + block * count * across * inner;
      for (int64_t column = 0; column < across; ++column) {
        if (inner == 1) {
          FOUR_AT_A_TIME
          for (int64_t row = 0; row < count; ++row) {
            filled[row] = matrix[row * across + column];
          }
        } else {
          copy(matrix + column * inner, across * inner, inner, filled, inner, count);
        }
        filled += count * inner;
      }
    }
  }
}

// The registers of a whole tile, as one long row. A number stays where it is.
template <class F, class T>
void apply_to_registers(Rows<T> a, Rows<T> b, Rows<T> c, T* filled, int64_t count) {
  with_widest_vectors([=]() INLINED {
    const T *x = a[0], *y = b[0], *z = c[0];
    const int64_t x_step = kLanes<T> & a.mask, y_step = kLanes<T> & b.mask, z_step = kLanes<T> & c.mask;
    ONE_AT_A_TIME
    for (T *piece = filled, *end = filled + count; piece < end; piece += kLanes<T>) {
      apply_piece<F>(x, y, z, piece);
      x += x_step;
      y += y_step;
      z += z_step;
    }
  });
}

template <class F, class T>
void apply_to_rows(Rows<T> a, Rows<T> b, Rows<T> c, T* filled, int64_t width, int64_t edges) {
  const int64_t last = width - kLanes<T>;
  with_vector_bytes_and_cache([=](auto, auto cache) INLINED {
    for (int64_t edge = 0; edge < edges; ++edge) {
      const T *const x = a[edge], *const y = b[edge], *const z = c[edge];
      const T *const next_x = a.coming(edge), *const next_y = b.coming(edge);
      T* const line = filled + edge * width;
      auto apply_from = [&](int64_t first) INLINED {
        fetch_line(next_x + (first & a.mask), cache);
        if (F::kOperands > 1) {
          fetch_line(next_y + (first & b.mask), cache);
        }
        apply_piece<F>(x + (first & a.mask), y + (first & b.mask), z + (first & c.mask), line + first);
      };
      ONE_AT_A_TIME
      for (int64_t first = 0; first < last; first += kLanes<T>) {
        apply_from(first);
      }
      apply_from(last);
    }
  });
}

template <class T>
void Loops<T>::apply(const Instruction& step, const Rows<T>* operands, bool is_flat, T* filled, int64_t edges) {
  const int64_t count = step.width * edges;
  with_formula(step.function, [&](auto formula) {
    using F = decltype(formula);
    const Rows<T> a = operands[0], b = operands[F::kOperands > 1], c = operands[F::kOperands - 1];
    if constexpr (F::kIsLong) {
      if (!a.mask) {
        std::fill_n(filled, count, *a[0]);
      }
      if (!is_flat) {
        copy(a, 0, step.width, filled, step.width, edges);
      }
      apply_series(step.function, is_flat && a.mask ? a[0] : filled, filled, count);
    } else if (is_flat) {
      apply_to_registers<F>(a, b, c, filled, count);
    } else if constexpr (!F::kIsLink) {  // which would be a chain
      apply_to_rows<F>(a, b, c, filled, step.width, edges);
    }
  });
}

// Each run overruns into the next, which is filled later.
template <int piece, class T>
void fill_runs(Rows<T> source, int64_t runs, int64_t count, T* filled, int64_t edges) {
  with_widest_vectors([=]() INLINED {
    T* run = filled;
    for (int64_t edge = 0; edge < edges; ++edge) {
      const T* const row = source[edge];
      FOUR_AT_A_TIME
      for (int64_t column = 0; column < runs; ++column, run += count) {
        const T value = row[column];
        ONE_AT_A_TIME
        for (int64_t first = 0; first < (piece < kLanes<T> ? 1 : count); first += piece) {
#pragma omp simd
          for (int64_t at = 0; at < piece; ++at)
            run[first + at] = value;
        }
      }
    }
  });
}

// The last piece of a run overlaps the one before it.
template <int piece, class T>
void repeat_runs(Rows<T> source, int64_t runs, int64_t count, int64_t length, T* filled, int64_t edges) {
  with_widest_vectors([=]() INLINED {
    T* lines = filled;
    for (int64_t edge = 0; edge < edges; ++edge) {
      for (int64_t run = 0; run < runs; ++run, lines += count * length) {
        ONE_AT_A_TIME
        for (int64_t done = 0; done < length; done += piece) {
          const int64_t first = std::min(done, length - piece);
          const T* const repeated = source[edge] + run * length + first;
          FOUR_AT_A_TIME
          for (int64_t turn = 0; turn < count; ++turn) {
            copy_piece<piece>(repeated, lines + turn * length + first);
          }
        }
      }
    }
  });
}

template <class T>
void Loops<T>::spread(const Instruction& step, Rows<T> source, bool is_flat, T* filled, int64_t edges) {
  const int64_t outer = step.outer, count = step.count, inner = step.inner;
  if (inner == 1) {
    const auto fill = count <= 4 ? fill_runs<4, T> : fill_runs<kLanes<T>, T>;
    return fill(source, outer * (is_flat ? edges : 1), count, filled, is_flat ? 1 : edges);
  }
  with_piece<kLanes<T>>(inner, [&](auto piece) { repeat_runs<piece>(source, outer, count, inner, filled, edges); });
}

template <Summand summand, int count, class T>
ON_BOTH T short_sum(const T* x, const T* y) {
  T total = 0;
  if constexpr (count > 1) {
    total = short_sum<summand, count - 1>(x, y);
  }
  add_summand(summand, x[count - 1], y[count - 1], total);
  return total;
}

// Of a long run. Its terms meet in the same order whatever the processor's vectors.
template <Summand summand, int stride, class T, class Cache>
ON_BOTH T long_sum(const T* x, const T* y, const T* next_x, const T* next_y, Cache cache, int64_t start, int64_t end) {
  typedef T Quarter __attribute__((vector_size(16)));
  typedef T Pack __attribute__((vector_size(32)));
  constexpr int kHalf = kLanes<T> / 2, kQuarter = kLanes<T> / 4;
  Pack even = {}, odd = {};
  auto absorb = [&](Pack& total, int64_t first) INLINED {
    Pack term, factor;
    memcpy(&term, x + first, sizeof term);
    memcpy(&factor, y + first, sizeof factor);
    add_summand(summand, term, factor, total);
  };
  auto fetch_from = [&](int64_t first) INLINED {
    fetch_line(next_x + first, cache);
    if (summand != Summand::kFirst) {
      fetch_line(next_y + first, cache);
    }
  };
  int64_t at = each_whole_piece<stride, T>(start, end, [&](int64_t first) INLINED {
    fetch_from(first);
    absorb(even, first);
    absorb(odd, first + kHalf);
  });
  if (!stride && at < end) {
    fetch_from(at);
  }
  if (!stride && at + kHalf <= end) {
    absorb(even, at);
    at += kHalf;
  }
  even += odd;
  Quarter quarters[2];
  memcpy(quarters, &even, sizeof even);
  const Quarter folded = quarters[0] + quarters[1];
  T total = folded[0] + folded[kQuarter / 2];
  if constexpr (kQuarter == 4) {
    total += folded[1] + folded[3];
  }
  ONE_AT_A_TIME
  for (; !stride && at < end; ++at) {
    add_summand(summand, x[at], y[at], total);
  }
  return total;
}

// They are summed side by side.
template <Summand summand, int count, class T>
void sum_short_runs(Rows<T> a, Rows<T> b, int64_t runs, T* filled, int64_t edges) {
  with_widest_vectors([=]() INLINED {
    for (int64_t edge = 0; edge < edges; ++edge) {
      const T *const x = a[edge], *const y = b[edge];
      T* __restrict const totals = filled + edge * runs;
#pragma omp simd
      for (int64_t run = 0; run < runs; ++run)
        totals[run] = short_sum<summand, count>(x + run * count, y + run * count);
    }
  });
}

template <Summand summand, int stride, class T>
void sum_long_runs(Rows<T> a, Rows<T> b, int64_t runs, int64_t count, T* filled, int64_t edges) {
  with_vector_bytes_and_cache([=](auto, auto cache) INLINED {
    T* total = filled;
    for (int64_t edge = 0; edge < edges; ++edge) {
      const T *const x = a[edge], *const y = b[edge], *const next_x = a.coming(edge), *const next_y = b.coming(edge);
      ONE_AT_A_TIME
      for (int64_t run = 0, first = 0; run < runs; ++run, first += count) {
        *total++ = long_sum<summand, stride>(x, y, next_x, next_y, cache, first, first + count);
      }
    }
  });
}

template <Summand summand, class T>
void sum_runs(Rows<T> a, Rows<T> b, int64_t runs, int64_t count, T* filled, int64_t edges) {
  with_short_length<7>(count, [&](auto known) {
    if constexpr (known != 0) {
      sum_short_runs<summand, known>(a, b, runs, filled, edges);
    } else {
      with_stride<T>(count, [&](auto stride) { sum_long_runs<summand, stride>(a, b, runs, count, filled, edges); });
    }
  });
}

// Along an axis that is not the last. A piece of the result stays in vector registers.
template <Operator op, int piece, class T>
void fold_lines(Rows<T> source, int64_t runs, int64_t count, int64_t length, T* filled, int64_t edges) {
  with_widest_vectors([=]() INLINED {
    T* line = filled;
    for (int64_t edge = 0; edge < edges; ++edge) {
      for (int64_t run = 0; run < runs; ++run, line += length) {
        ONE_AT_A_TIME
        for (int64_t done = 0; done < length; done += piece) {
          const int64_t first = std::min(done, length - piece);
          const T* const terms = source[edge] + run * count * length + first;
          T totals[piece];
#pragma omp simd
          for (int at = 0; at < piece; ++at)
            totals[at] = terms[at];
          ONE_AT_A_TIME
          for (int64_t term = 1; term < count; ++term)
            reduce_piece<op, false, piece>(terms + term * length, T(), totals);
          copy_piece<piece>(totals, line + first);
        }
      }
    }
  });
}

template <Operator op, int count, class T>
ON_BOTH T folded_by_halves(T* terms) {
  if constexpr (count > 1) {
    reduce_piece<op, false, count / 2>(terms + count / 2, T(), terms);
    return folded_by_halves<op, count / 2>(terms);
  }
  return *terms;
}

// Of each run along the last axis. To meet a number twice, where pieces overlap, changes no extreme.
template <Operator op, int piece, class T>
void extremes_of_runs(Rows<T> source, int64_t runs, int64_t count, T* filled, int64_t edges) {
  with_widest_vectors([=]() INLINED {
    T* extreme = filled;
    for (int64_t edge = 0; edge < edges; ++edge) {
      for (int64_t run = 0; run < runs; ++run) {
        const T* const terms = source[edge] + run * count;
        T extremes[piece];
        copy_piece<piece>(terms + count - piece, extremes);
        ONE_AT_A_TIME
        for (int64_t first = 0; first + piece < count; first += piece) {
          reduce_piece<op, false, piece>(terms + first, T(), extremes);
        }
        *extreme++ = folded_by_halves<op, piece>(extremes);
      }
    }
  });
}

template <class T>
void Loops<T>::fold(const Instruction& step, const Rows<T>* operands, bool is_flat, T* filled, int64_t edges) {
  const int64_t outer = step.outer, count = step.count, inner = step.inner;
  if (inner == 1 && step.op == Operator::kSum) {
    constexpr decltype(&sum_runs<Summand::kFirst, T>) kLoops[] = {
        sum_runs<Summand::kFirst>, sum_runs<Summand::kProduct>, sum_runs<Summand::kSquaredDifference>,
        sum_runs<Summand::kAbsoluteDifference>};
    const int64_t runs = outer * (is_flat ? edges : 1), lines = is_flat ? 1 : edges;
    return kLoops[static_cast<int>(step.summand)](operands[0], operands[1], runs, count, filled, lines);
  }
  with_operator(step.op, [&](auto by) {
    constexpr Operator kOp = decltype(by)::kOp;
    if (!count) {
      std::fill_n(filled, edges * step.width, identity<kOp, T>());
    } else if (inner > 1) {
      with_piece<kLanes<T>>(
          inner, [&](auto piece) { fold_lines<kOp, piece>(operands[0], outer, count, inner, filled, edges); });
    } else if constexpr (kOp != Operator::kSum) {
      with_piece<kLanes<T>>(
          count, [&](auto piece) { extremes_of_runs<kOp, piece>(operands[0], outer, count, filled, edges); });
    }
  });
}

// Such rows are in a register.
template <Operator op, int width, class T>
void reduce_short_rows(const T* terms, Positions destinations, Totals<T> totals, int64_t edges) {
  constexpr int kEven = kEvenPart<width>;
  FOUR_AT_A_TIME
  for (int64_t edge = 0; edge < edges; ++edge, terms += width) {
    T* const total = totals.sums + (destinations[edge] - totals.base) * width;
    reduce_piece<op, false, kEven>(terms, T(), total);
    reduce_piece<op, false, width - kEven>(terms + kEven, T(), total + kEven);
  }
}

template <Operator op, bool is_scaled, int stride, class T>
void reduce_rows(const Instruction& step, Rows<T> terms, Rows<T> scales, Positions destinations, Totals<T> totals,
                 int64_t edges) {
  const int64_t width = step.width, heads = is_scaled ? step.outer : 1, run = step.inner;
  // With so little work for a row, it must be asked for earlier than usual.
  const int64_t further = terms.is_scattered() ? kEdgesAheadOfAReduction - kEdgesAhead : 0;
  with_widest_vectors([=]() INLINED {
    for (int64_t edge = 0; edge < edges; ++edge) {
      T* const total = totals.sums + (destinations[edge] - totals.base) * width;
      const T *const term = terms[edge], *const coming = terms.coming(std::min(edge + further, edges - 1));
      for (int64_t head = 0, column = 0; head < heads; ++head) {
        const T factor = is_scaled ? scales[edge][head] : 1;
        auto absorb = [&](auto length) INLINED {
          reduce_piece<op, is_scaled, decltype(length)::value>(term + column, factor, total + column);
          column += length;
        };
        const int64_t end = column + run;
        column = each_whole_piece<stride, T>(column, end, [&](int64_t first) INLINED {
          fetch_line(coming + first);
          reduce_piece<op, is_scaled, kLanes<T>>(term + first, factor, total + first);
        });
        if (stride || column == end) {
          continue;
        }
        fetch_line(coming + column);
        if (kLanes<T> > 8 && run & 8) {
          absorb(Length<8>());
        }
        if (run & 4) {
          absorb(Length<4>());
        }
        if (run & 2) {
          absorb(Length<2>());
        }
        if (run & 1) {
          absorb(Length<1>());
        }
      }
    }
  });
}

template <class T>
void Loops<T>::reduce(const Instruction& step, Operator op, const Rows<T>* operands, Positions destinations,
                      Totals<T> totals, int64_t edges) {
  if (step.operands[1] >= 0) {
    return with_stride<T>(step.inner, [&](auto stride) {
      reduce_rows<Operator::kSum, true, stride>(step, operands[0], operands[1], destinations, totals, edges);
    });
  }
  with_operator(op, [&](auto by) {
    with_short_length(step.width, [&](auto known) {
      constexpr Operator kOp = decltype(by)::kOp;
      if constexpr (known != 0) {
        return reduce_short_rows<kOp, known>(operands[0][0], destinations, totals, edges);
      }
      with_stride<T>(step.inner, [&](auto stride) {
        reduce_rows<kOp, false, stride>(step, operands[0], operands[0], destinations, totals, edges);
      });
    });
  });
}

}  // namespace onnx_ops
