// Sort and Search on CUDA.
#include <cub/device/device_radix_sort.cuh>

#include "cuda/launch.cuh"
#include "ops/order.h"

namespace onnx_ops {
namespace {

template <class T>
struct Rank {
  const T* keys;
  bool descending;
  Unsigned<T>* ranks;
  uint64_t* places;

  __device__ void operator()(int64_t at) const { ranks[at] = ranked(keys[at], descending), places[at] = at; }
};

struct LineOf {
  const uint64_t* places;
  int64_t length;
  uint64_t* lines;

  __device__ void operator()(int64_t at) const { lines[at] = places[at] / length; }
};

struct WithinLine {
  uint64_t* places;
  int64_t length;

  __device__ void operator()(int64_t at) const { places[at] %= length; }
};

template <class T>
struct Find {
  Lines p;

  __device__ void operator()(int64_t at) const {
    const T* keys = static_cast<const T*>(p.keys) + at / p.count * p.length;
    search<1>(keys, p.length, static_cast<const T*>(p.values) + at, p.right, p.result + at);
  }
};

// `keys` has room for twice the elements.
template <class Key>
void sort_stably(const Lines& p, Context& context, Key* keys, int bits, const uint64_t* from, uint64_t* to) {
  const int64_t total = p.lines * p.length;
  size_t bytes = 0;
  auto sort = [&](char* room) {
    if (context.has_failed()) {
      return;
    }
    const auto stream = stream_of(context);
    check(context, cub::DeviceRadixSort::SortPairs(room, bytes, keys, keys + total, from, to, total, 0, bits, stream));
  };
  sort(nullptr);
  sort(Scratch<char>(context, p.device, bytes).data());
}

}  // namespace

// All the keys are sorted together, and then by their line. That suits few long lines as well as many short ones.
void sort_on_cuda(const Lines& p, Context& context) {
  p.typed([&](auto zero) {
    using T = decltype(zero);
    const int64_t total = p.lines * p.length;
    Scratch<uint64_t> keys(context, p.device, 2 * total), spare(context, p.device, total);
    auto* const ranks = reinterpret_cast<Unsigned<T>*>(keys.data());
    uint64_t *from = spare.data(), *to = reinterpret_cast<uint64_t*>(p.result);
    if (p.lines > 1) {
      std::swap(from, to);
    }
    launch(context, total, Rank<T>{static_cast<const T*>(p.keys), p.descending, ranks, from});
    sort_stably(p, context, ranks, 8 * sizeof(T), from, to);
    if (p.lines == 1) {
      return;
    }
    launch(context, total, LineOf{to, p.length, keys.data()});
    sort_stably(p, context, keys.data(), 64 - __builtin_clzll(p.lines - 1), to, from);
    launch(context, total, WithinLine{from, p.length});
  });
}

void search_on_cuda(const Lines& p, Context& context) {
  p.typed([&](auto zero) { launch(context, p.lines * p.count, Find<decltype(zero)>{p}); });
}

}  // namespace onnx_ops
