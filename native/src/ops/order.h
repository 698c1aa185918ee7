// Sort and Search, as docs/reference/custom-ops.md specifies them: what both devices share.
#pragma once

#include <type_traits>

#include "ort/runtime.h"

namespace onnx_ops {

// One run of a node: for each line of `keys`, a line of `count` positions.
struct Lines {
  Lines(Context& context, bool has_values, bool is_second_way) : descending(is_second_way), right(is_second_way) {
    const Input given(context, 0), wanted(context, has_values);
    REQUIRE(given.shape.size() == 2 && wanted.shape.size() == 2, "the inputs must be 2-d");
    REQUIRE(given.shape[0] == wanted.shape[0], "the inputs must have equally many lines");
    keys = given.data;
    values = wanted.data;
    type = given.type;
    lines = given.shape[0];
    length = given.shape[1];
    count = wanted.shape[1];
    const Output output(context, wanted.shape);
    result = static_cast<int64_t*>(output.data);
    device = output.device;
  }

  bool descending, right;  // of a sort, and of a search
  const void *keys, *values;
  Type type;
  int64_t lines, length, count;
  int64_t* result;
  const OrtMemoryInfo* device;

  // Calls `run` with a zero of the keys' type, unless there is nothing to do.
  template <class Run>
  void typed(Run run) const {
    if (!lines || !count) {
      return;
    }
    with_type(type, run);
  }
};

template <class T>
using Unsigned = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

// An integer that orders as PyTorch orders the key: NaN is the largest, and the two zeros are equal.
template <class T>
ON_BOTH Unsigned<T> ranked(T key, bool descending) {
  constexpr Unsigned<T> top = Unsigned<T>(1) << (8 * sizeof(T) - 1);
  Unsigned<T> rank = bits_as<Unsigned<T>>(key) ^ top;
  if constexpr (std::is_floating_point_v<T>) {
    rank = key != key ? ~Unsigned<T>(0) : key == 0 ? top : key < 0 ? rank ^ ~top : rank;
  }
  return descending ? ~rank : rank;
}

// Whether a value goes at or before this entry. The probes are PyTorch's, so the answers agree even with NaN.
template <class T>
ON_BOTH bool goes_before(T entry, T value, bool right) {
  return right ? entry > value : entry >= value;
}

// Searches for `batch` values at once, so that their loads overlap. `high` is the last of `scaled >> step` candidates.
template <int batch, bool right, class T>
ON_BOTH void search(const T* keys, int64_t length, const T* values, int64_t* places) {
  int64_t high[batch], scaled[batch];
  for (int at = 0; at < batch; ++at) {
    high[at] = length;
    scaled[at] = length + 1;
  }
  for (int step = 0; length >> step; ++step) {
    for (int at = 0; at < batch; ++at) {
      const int64_t half = scaled[at] >> (step + 1), probe = high[at] - half;
      const int64_t found = goes_before(keys[probe - (probe == length)], values[at], right);
      high[at] -= half & -found;
      scaled[at] += found << step;
    }
  }
  for (int at = 0; at < batch; ++at) {
    places[at] = high[at];
  }
}

template <int batch, class T>
ON_BOTH void search(const T* keys, int64_t length, const T* values, bool right, int64_t* places) {
  right ? search<batch, true>(keys, length, values, places) : search<batch, false>(keys, length, values, places);
}

void sort_on_cpu(const Lines& lines, Context& context);
void sort_on_cuda(const Lines& lines, Context& context);
void search_on_cpu(const Lines& lines, Context& context);
void search_on_cuda(const Lines& lines, Context& context);

}  // namespace onnx_ops
