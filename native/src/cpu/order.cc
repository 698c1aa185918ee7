// Sort and Search on the CPU.
#include "ops/order.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace onnx_ops {
namespace {

constexpr int64_t kSmallestTask = 1 << 13;  // elements
constexpr int64_t kMostTasks = 64;
constexpr int64_t kShortLine = 48;

template <class Rank>
struct Item {
  Rank rank;
  int64_t place;
};

// A key's place is the number of keys that precede it.
template <class Rank>
void sort_short_line(const Item<Rank>* items, int length, int64_t* order) {
  Rank ranks[kShortLine];
  for (int at = 0; at < length; ++at) {
    ranks[at] = items[at].rank;
  }
  uint64_t taken = 0;
  for (int at = 0; at < length; ++at) {
    int place = 0;
#pragma omp simd reduction(+ : place)
    for (int other = 0; other < length; ++other) {
      place += ranks[other] < ranks[at];
    }
    place += __builtin_ctzll(~taken >> place);  // past the equal keys that came earlier
    taken |= uint64_t(1) << place;
    order[place] = at;
  }
}

// A radix sort from the lowest digit, over only the bits in which the keys differ. `items` has room for two lines.
template <class T>
void sort_line(const T* keys, int64_t length, bool descending, Item<Unsigned<T>>* items, int64_t* order) {
  using Rank = Unsigned<T>;
  Rank low = ~Rank(0), high = 0;
  for (int64_t at = 0; at < length; ++at) {
    items[at] = {ranked(keys[at], descending), at};
    low = std::min(low, items[at].rank);
    high = std::max(high, items[at].rank);
  }
  if (low == high) {
    return std::iota(order, order + length, 0);
  }
  if (length <= kShortLine) {
    return sort_short_line(items, length, order);
  }
  const int bits = 64 - __builtin_clzll(high - low), passes = divided_up(bits, length < 4096 ? 8 : 11);
  const int digit_bits = divided_up(bits, passes), digits = 1 << digit_bits;
  auto *from = items, *to = items + length;
  for (int pass = 0; pass < passes; ++pass, std::swap(from, to)) {
    auto digit = [=](int64_t at) { return (from[at].rank - low) >> (pass * digit_bits) & (digits - 1); };
    int64_t next[1 << 11];
    std::fill_n(next, digits, 0);
    for (int64_t at = 0; at < length; ++at) {
      ++next[digit(at)];
    }
    for (int64_t value = 0, place = 0; value < digits; ++value) {
      place += std::exchange(next[value], place);
    }
    auto deal = [&](auto* places, auto content) {
      for (int64_t at = 0; at < length; ++at) {
        auto* place = places + next[digit(at)]++;
        __builtin_prefetch(reinterpret_cast<char*>(place) + 64, 1);
        *place = content(at);
      }
    };
    if (pass + 1 < passes) {
      deal(to, [=](int64_t at) { return from[at]; });
    } else {
      deal(order, [=](int64_t at) { return from[at].place; });
    }
  }
}

}  // namespace

void sort_on_cpu(const Lines& p, Context& context) {
  p.typed([&](auto zero) {
    using T = decltype(zero);
    const int64_t step = std::max(divided_up(kSmallestTask, p.length), divided_up(p.lines, kMostTasks));
    in_parallel(context, divided_up(p.lines, step), [&](int64_t task) {
      Scratch<Item<Unsigned<T>>> items(context, p.device, 2 * p.length);
      if (context.has_failed()) {
        return;
      }
      for (int64_t line = task * step; line < std::min((task + 1) * step, p.lines); ++line) {
        const T* keys = static_cast<const T*>(p.keys) + line * p.length;
        sort_line(keys, p.length, p.descending, items.data(), p.result + line * p.length);
      }
    });
  });
}

void search_on_cpu(const Lines& p, Context& context) {
  p.typed([&](auto zero) {
    using T = decltype(zero);
    constexpr int kBatch = 8;
    const int64_t total = p.lines * p.count;
    const T* const values = static_cast<const T*>(p.values);
    in_parallel(context, divided_up(total, kSmallestTask), [&](int64_t task) {
      for (int64_t at = task * kSmallestTask, last = std::min(at + kSmallestTask, total); at < last;) {
        const int64_t line = at / p.count, end = std::min((line + 1) * p.count, last);
        const T* keys = static_cast<const T*>(p.keys) + line * p.length;
        for (; at + kBatch <= end; at += kBatch) {
          search<kBatch>(keys, p.length, values + at, p.right, p.result + at);
        }
        for (; at < end; ++at) {
          search<1>(keys, p.length, values + at, p.right, p.result + at);
        }
      }
    });
  });
}

}  // namespace onnx_ops
