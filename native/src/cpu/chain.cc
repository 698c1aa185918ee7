// As in series.cc. A link's product meets a sum only after the next jump, so those two are never fused.
#ifndef __clang__
#pragma GCC optimize("fp-contract=fast")
#endif

#include "cpu/chain.h"

#include "cpu/vectors.h"

namespace onnx_ops {
namespace {

// A sum of pieces for each of `kAbreast` edges. Its terms meet in the same order whatever the processor's vectors.
template <class T>
class Sums {
 public:
  typedef T Four __attribute__((vector_size(4 * sizeof(T))));

  ON_BOTH void add(int member, const void* piece) {
    Half halves[2];
    memcpy(halves, piece, sizeof halves);
    sums_[member] += halves[0] + halves[1];
  }

  // All are folded together, which takes a third of the steps.
  ON_BOTH Four totals() const {
    static_assert(kAbreast == 4);
    const Four front = in_pairs(as_four(sums_[0]), as_four(sums_[1])),
               back = in_pairs(as_four(sums_[2]), as_four(sums_[3]));
    return Four{front[0], front[1], back[0], back[1]} + Four{front[2], front[3], back[2], back[3]};
  }

 private:
  typedef T Half __attribute__((vector_size(kLanes<T> / 2 * sizeof(T))));

  static ON_BOTH Four as_four(Half half) {
    Four fours[sizeof(Half) / sizeof(Four)];
    memcpy(fours, &half, sizeof half);
    if constexpr (sizeof(Half) > sizeof(Four)) {
      fours[0] += fours[1];
    }
    return fours[0];
  }

  static ON_BOTH Four in_pairs(Four a, Four b) { return Four{a[0], b[0], a[1], b[1]} + Four{a[2], b[2], a[3], b[3]}; }

  Half sums_[kAbreast] = {};
};

// A piece of the rows of `kAbreast` edges, in vectors of so many bytes.
template <class T, int bytes, class Cache>
class Pieces {
 public:
  typedef T Vector __attribute__((vector_size(bytes)));
  static constexpr int kWidth = bytes / sizeof(T), kParts = kLanes<T> / kWidth;

  // The value of a chain from this column on. Of the rows that come later, it asks for what lies at `asked`.
  ON_BOTH Pieces(const Chain<T>& chain, int64_t edge, int64_t column, int64_t asked) : asked_(asked) {
    take_rows(chain.source, edge, column, [](Vector, Vector given) INLINED { return given; });
    ONE_AT_A_TIME
    for (const Link<T>* link = chain.first; link < chain.last; ++link) {
      follow(*link, edge, column);
    }
  }

  ON_BOTH void write(int member, T* line) const {
    written_out<kParts>([&](int part) INLINED { store(vectors_[member][part], line + part * kWidth); });
  }

  template <Operator op>
  ON_BOTH void reduce_into(int member, T* totals) const {
    written_out<kParts>([&](int part) INLINED {
      store(combined<op>(loaded(totals + part * kWidth), vectors_[member][part]), totals + part * kWidth);
    });
  }

  ON_BOTH void add_to(Sums<T>& sums) const {
    written_out<kAbreast>([&](int member) INLINED { sums.add(member, vectors_[member]); });
  }

  // The first `count` elements of each piece become `filler`.
  ON_BOTH void cover(int count, T filler) {
    static constexpr T kPlaces[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    each([&](Vector& held, int, int first)
             INLINED { held = loaded(kPlaces + first) < T(count) ? filler - Vector() : held; });
  }

 private:
  static ON_BOTH Vector loaded(const T* source) {
    Vector vector;
    memcpy(&vector, source, bytes);
    return vector;
  }

  static ON_BOTH void store(Vector vector, T* line) { memcpy(line, &vector, bytes); }

  // Calls `visit(a vector, its edge, its first element in the piece)` for each.
  template <class Visit>
  ON_BOTH void each(Visit visit) {
    written_out<kAbreast * kParts>([&](int number) INLINED {
      visit(vectors_[number / kParts][number % kParts], number / kParts, number % kParts * kWidth);
    });
  }

  // In these, each vector becomes `join(itself, the one in its place in the operand)`.
  template <class Join>
  ON_BOTH void take_rows(const Rows<T>& rows, int64_t edge, int64_t column, Join join) {
    if (rows.is_scattered()) {
      written_out<kAbreast>([&](int member) INLINED { fetch_line(rows.coming(edge + member) + asked_, Cache()); });
    }
    each([&](Vector& held, int member, int first)
             INLINED { held = join(held, loaded(rows[edge + member] + column + first)); });
  }

  template <class Join>
  ON_BOTH void take_shared(const Rows<T>& rows, int64_t column, Join join) {
    const T* const piece = rows[0] + (column & rows.mask);
    each([&](Vector& held, int, int first) INLINED { held = join(held, loaded(piece + first)); });
  }

  template <class F, Form form>
  ON_BOTH void apply(const Rows<T>& other, int64_t edge, int64_t column) {
    [[maybe_unused]] const auto join = [](auto held, auto given) INLINED {
      return form == Form::kRowsThenHeld || form == Form::kSharedThenHeld ? F::of(given, held, held)
                                                                          : F::of(held, given, given);
    };
    if constexpr (!F::kIsLink || (F::kOperands == 1 && form != Form::kHeldAlone)) {
      __builtin_unreachable();
    } else if constexpr (form == Form::kHeldAlone) {
      each([&](Vector& held, int, int) INLINED { held = join(held, held); });
    } else if constexpr (form == Form::kHeldThenRows || form == Form::kRowsThenHeld) {
      take_rows(other, edge, column, join);
    } else {
      take_shared(other, column, join);
    }
  }

  ON_BOTH void follow(const Link<T>& link, int64_t edge, int64_t column) {
#define ONNX_OPS_FORM(name, form)           \
  case code_of(Function::name, Form::form): \
    return apply<Formula<Function::name>, Form::form>(link.other, edge, column);
#define ONNX_OPS_FORMS(name, ...)      \
  ONNX_OPS_FORM(name, kHeldAlone)      \
  ONNX_OPS_FORM(name, kHeldThenRows)   \
  ONNX_OPS_FORM(name, kRowsThenHeld)   \
  ONNX_OPS_FORM(name, kHeldThenShared) \
  ONNX_OPS_FORM(name, kSharedThenHeld)
    switch (link.code) { ONNX_OPS_FOR_EACH_FUNCTION(ONNX_OPS_FORMS) }
#undef ONNX_OPS_FORMS
#undef ONNX_OPS_FORM
    __builtin_unreachable();
  }

  const int64_t asked_;
  Vector vectors_[kAbreast][kParts] = {};
};

// Calls `visit(the value of the chain, its column, how many of its elements the piece before had too)` along a run.
// The last piece ends with the run, so it may overlap. Its own start is then in a line that was asked for already.
template <int bytes, class Cache, class T, class Visit>
ON_BOTH void each_piece(const Chain<T>& chain, Cache, int64_t edge, int64_t first, int64_t length, Visit visit) {
  const int64_t end = first + length;
  ONE_AT_A_TIME
  for (int64_t done = first; done < end; done += kLanes<T>) {
    const int64_t column = std::min(done, end - kLanes<T>);
    Pieces<T, bytes, Cache> pieces(chain, edge, column, done);
    visit(pieces, column, done - column);
  }
}

// Calls `visit` with each member of the set that starts at `edge`, short of `edges`.
template <class Visit>
ON_BOTH void each_member(int64_t edge, int64_t edges, Visit visit) {
  written_out<kAbreast>([&](int member) INLINED {
    if (edge + member < edges) {
      visit(member);
    }
  });
}

}  // namespace

template <class T>
void Chain<T>::fill(const Instruction& step, T* filled, int64_t edges) const {
  with_vector_bytes_and_cache([=, chain = *this, width = int64_t(step.width)](auto bytes, auto cache) INLINED {
    for (int64_t edge = 0; edge < edges; edge += kAbreast) {
      each_piece<bytes>(chain, cache, edge, 0, width, [&](auto& pieces, int64_t column, int) INLINED {
        each_member(edge, edges,
                    [&](int member) INLINED { pieces.write(member, filled + (edge + member) * width + column); });
      });
    }
  });
}

template <class T>
void Chain<T>::sum(const Instruction& step, T* filled, int64_t edges) const {
  with_vector_bytes_and_cache(
      [=, chain = *this, runs = int64_t(step.outer), count = int64_t(step.count)](auto bytes, auto cache) INLINED {
        for (int64_t edge = 0; edge < edges; edge += kAbreast) {
          for (int64_t run = 0; run < runs; ++run) {
            Sums<T> sums;
            each_piece<bytes>(chain, cache, edge, run * count, count, [&](auto& pieces, int64_t, int overlap) INLINED {
              if (overlap) {
                pieces.cover(overlap, 0);
              }
              pieces.add_to(sums);
            });
            const auto totals = sums.totals();
            written_out<kAbreast>([&](int member) INLINED { filled[(edge + member) * runs + run] = totals[member]; });
          }
        }
      });
}

template <class T>
void Chain<T>::reduce(const Instruction& step, Operator op, Positions destinations, Totals<T> totals,
                      int64_t edges) const {
  // Only the negative zero changes no sum.
  const T neutral = op == Operator::kSum ? -0.0 : op == Operator::kMax ? -INFINITY : INFINITY;
  with_vector_bytes_and_cache([=, chain = *this, width = int64_t(step.width)](auto bytes, auto cache) INLINED {
    for (int64_t edge = 0; edge < edges; edge += kAbreast) {
      T* lines[kAbreast] = {};
      each_member(edge, edges, [&](int member) INLINED {
        lines[member] = totals.sums + (destinations[edge + member] - totals.base) * width;
      });
      each_piece<bytes>(chain, cache, edge, 0, width, [&](auto& pieces, int64_t column, int overlap) INLINED {
        if (overlap) {
          pieces.cover(overlap, neutral);
        }
        with_operator(op, [&](auto by) INLINED {
          each_member(edge, edges, [&](int member) INLINED {
            pieces.template reduce_into<decltype(by)::kOp>(member, lines[member] + column);
          });
        });
      });
    }
  });
}

template struct Chain<float>;
template struct Chain<double>;

}  // namespace onnx_ops
