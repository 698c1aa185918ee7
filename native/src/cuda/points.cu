// Nearest, Radius and Farthest on CUDA. The points are ordered along a Morton curve, and a thread takes one query.
#include <cub/block/block_reduce.cuh>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "cuda/atomics.cuh"
#include "cuda/launch.cuh"
#include "points/queries.h"

namespace onnx_ops {
namespace {

constexpr int kMostBitsForAnAxis = 16, kSamplingThreads = 512;

// `run(room, bytes)` is one of CUB's algorithms, which first says how much room it needs.
template <class Run>
void with_room(const PointSearch& search, Context& context, Run run) {
  size_t bytes = 0;
  check(context, run(nullptr, bytes));
  const Scratch<char> room(context, search.device, bytes);
  if (!context.has_failed()) {
    check(context, run(room.data(), bytes));
  }
}

template <class T>
struct ClearRoot {
  Tree<T> tree;

  __device__ void operator()(int64_t) const { tree.boxes[1] = Box<T>::empty(); }
};

template <class T>
struct WidenRoot {
  Tree<T> tree;

  __device__ void operator()(int64_t number) const {
    for (int axis = 0; axis < tree.boxed_axes(); ++axis) {
      if (const Pack<T, 1> own = {{tree.point(number)[axis]}}; isfinite(own.values[0])) {
        hand_over<Operator::kMin>(&tree.boxes[1].low[axis], own);
        hand_over<Operator::kMax>(&tree.boxes[1].high[axis], own);
      }
    }
  }
};

// The cloud comes first in a key, so that each keeps its positions.
template <class T>
struct MakeKey {
  Tree<T> tree;
  int bits;
  uint64_t* keys;
  int32_t* numbers;

  __device__ void operator()(int64_t number) const {
    const Box<T> all = tree.boxes[1];
    T side = 0;
    for (int axis = 0; axis < tree.boxed_axes(); ++axis) {
      side = max(side, all.high[axis] - all.low[axis]);
    }
    uint64_t key = uint64_t(tree.points.cloud_of(number) + 1) << (kBoxedAxes * bits);
    for (int axis = 0; axis < tree.boxed_axes(); ++axis) {
      const float share = __saturatef((tree.point(number)[axis] - all.low[axis]) / side);
      const uint64_t cell = share * ((1 << bits) - 1);
      for (int bit = 0; bit < bits; ++bit) {
        key |= (cell >> bit & 1) << (kBoxedAxes * bit + axis);
      }
    }
    keys[number] = key;
    numbers[number] = number;
  }
};

template <class T>
struct FillLeaf {
  Tree<T> tree;

  __device__ void operator()(int64_t leaf) const { tree.fill_leaf(leaf); }
};

template <class T>
struct FillBranch {
  Tree<T> tree;
  int64_t first;

  __device__ void operator()(int64_t number) const { tree.fill_branch(first + number); }
};

template <class T>
void build(const PointSearch& search, const Tree<T>& tree, Context& context) {
  const int64_t count = tree.points.count;
  const int cloud_bits = 64 - __builtin_clzll(tree.points.clouds + 1);
  const int bits = std::min(kMostBitsForAnAxis, (64 - cloud_bits) / kBoxedAxes);
  const Scratch<uint64_t> keys(context, search.device, 2 * count);
  const Scratch<int32_t> numbers(context, search.device, count);
  launch(context, 1, ClearRoot<T>{tree});
  launch(context, count, WidenRoot<T>{tree});
  launch(context, count, MakeKey<T>{tree, bits, keys.data(), numbers.data()});
  with_room(search, context, [&](void* room, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(room, bytes, keys.data(), keys.data() + count, numbers.data(), tree.order,
                                           count, 0, cloud_bits + kBoxedAxes * bits, stream_of(context));
  });
  launch(context, tree.first_leaf, FillLeaf<T>{tree});
  for (int64_t row = tree.first_leaf / 2; row; row /= 2) {
    launch(context, row, FillBranch<T>{tree, row});
  }
}

template <class T>
struct FindNearest {
  Queries<T> queries;
  typename Queries<T>::Candidate* best;
  int64_t* result;

  __device__ void operator()(int64_t turn) const {
    queries.find_nearest(queries.in_turn(turn), best + turn, queries.search.queries.count, result);
  }
};

template <class T>
void nearest(const Queries<T>& queries, Context& context) {
  const PointSearch& search = queries.search;
  const int64_t count = search.queries.count, room = std::min(search.most, search.points.count);
  int64_t* const result = static_cast<int64_t*>(Output(context, {count, search.most}).data);
  const Scratch<typename Queries<T>::Candidate> best(context, search.device, count * room);
  launch(context, search.most ? count : 0, FindNearest<T>{queries, best.data(), result});
}

template <class T>
struct CountPairs {
  Queries<T> queries;
  int64_t* counts;

  __device__ void operator()(int64_t turn) const {
    const int64_t query = queries.in_turn(turn);
    int64_t count = 0;
    queries.each_within_radius(query, [&](int32_t) { ++count; });
    counts[query] = min(count, queries.search.most);
  }
};

// Each query keeps its earliest points, by an insertion sort.
template <class T>
struct WritePairs {
  Queries<T> queries;
  const int64_t* ends;
  int64_t *owners, *points;

  __device__ void operator()(int64_t turn) const {
    const int64_t query = queries.in_turn(turn), first = query ? ends[query - 1] : 0, end = ends[query];
    int64_t filled = first;
    queries.each_within_radius(query, [&](int32_t point) {
      if (filled == end && (first == end || points[end - 1] < point)) {
        return;
      }
      int64_t place = filled < end ? filled++ : end - 1;
      for (; place > first && point < points[place - 1]; --place) {
        points[place] = points[place - 1];
      }
      points[place] = point;
    });
    for (int64_t pair = first; pair < end; ++pair) {
      owners[pair] = query;
    }
  }
};

// The host waits for the number of pairs.
template <class T>
void within_radius(const Queries<T>& queries, Context& context) {
  const int64_t count = queries.search.queries.count;
  const Scratch<int64_t> ends(context, queries.search.device, count);
  const cudaStream_t stream = stream_of(context);
  int64_t total = 0;
  launch(context, count, CountPairs<T>{queries, ends.data()});
  with_room(queries.search, context, [&](void* room, size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(room, bytes, ends.data(), ends.data(), count, stream);
  });
  if (count && !context.has_failed()) {
    check(context, cudaMemcpyAsync(&total, ends.data() + count - 1, sizeof total, cudaMemcpyDeviceToHost, stream));
    check(context, cudaStreamSynchronize(stream));
  }
  int64_t* const result = static_cast<int64_t*>(Output(context, {2, total}).data);
  launch(context, total ? count : 0, WritePairs<T>{queries, ends.data(), result, result + total});
}

// A block takes one cloud.
template <class T>
__global__ void sample(Tree<T> tree, Stretches samples, T* distances, Remote<T>* remotest, int64_t* result) {
  using Choice = cub::BlockReduce<Remote<T>, kSamplingThreads>;
  __shared__ typename Choice::TempStorage room;
  __shared__ int32_t chosen;
  const Sampler<T> sampler(tree, blockIdx.x, distances, remotest);
  const int64_t first = samples.start(blockIdx.x), end = samples.start(blockIdx.x + 1);
  int32_t latest = sampler.first;
  for (int64_t place = first; place < end && sampler.first < sampler.end; ++place) {
    Remote<T> best = sampler.none();
    for (int64_t leaf = sampler.first_leaf + threadIdx.x; leaf < sampler.end_leaf; leaf += kSamplingThreads) {
      const Remote<T> own = sampler.take_in(leaf, latest, place == first);
      best = own.beats(best) ? own : best;
    }
    best = Choice(room).Reduce(best, [](Remote<T> one, Remote<T> other) { return other.beats(one) ? other : one; });
    if (!threadIdx.x) {
      result[place] = latest;
      chosen = best.point;
    }
    __syncthreads();
    latest = chosen;
    __syncthreads();
  }
}

template <class T>
void farthest(const PointSearch& search, const Tree<T>& tree, Context& context) {
  const Stretches& samples = search.queries;
  int64_t* const result = static_cast<int64_t*>(Output(context, {samples.count}).data);
  const Scratch<T> distances(context, search.device, tree.points.count);
  const Scratch<Remote<T>> remotest(context, search.device, tree.leaves + samples.clouds);
  if (samples.count && samples.clouds && !context.has_failed()) {
    sample<<<samples.clouds, kSamplingThreads, 0, stream_of(context)>>>(tree, samples, distances.data(),
                                                                        remotest.data(), result);
    check(context, cudaGetLastError());
  }
}

template <class T>
void run_as(const PointSearch& search, Context& context) {
  const OwnedTree<T> tree(search, context);
  build(search, tree, context);
  if (search.query == Query::kFarthest) {
    return farthest(search, tree, context);
  }
  const Queries<T> queries(search, tree);
  search.query == Query::kNearest ? nearest(queries, context) : within_radius(queries, context);
}

}  // namespace

void search_points_on_cuda(const PointSearch& search, Context& context) {
  search.type == kDouble ? run_as<double>(search, context) : run_as<float>(search, context);
}

}  // namespace onnx_ops
