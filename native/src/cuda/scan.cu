// CumSum on CUDA. Each line is cut into stretches. One launch adds up each stretch, and a second one scans it.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "cuda/launch.cuh"
#include "ops/scan.h"

namespace onnx_ops {
namespace {

constexpr int kThreads = 256;  // and the most stretches in a line
constexpr int kTermsEach = 4;
constexpr int64_t kBatch = kThreads * kTermsEach;

template <class T>
struct Stretches {
  const T* terms;
  T* result;
  RunningTotal<T>* sums;  // of each
  int64_t line_length, length, count;

  __device__ int64_t first() const { return blockIdx.x / count * line_length + blockIdx.x % count * length; }
  __device__ int64_t end() const { return min(first() + length, (blockIdx.x / count + 1) * line_length); }
};

template <class T>
__global__ void add_up(Stretches<T> stretches) {
  using Reduce = cub::BlockReduce<RunningTotal<T>, kThreads>;
  __shared__ typename Reduce::TempStorage room;
  RunningTotal<T> total = 0;
  for (int64_t at = stretches.first() + threadIdx.x; at < stretches.end(); at += kThreads) {
    total += stretches.terms[at];
  }
  total = Reduce(room).Sum(total);
  if (!threadIdx.x) {
    stretches.sums[blockIdx.x] = total;
  }
}

template <class T>
__global__ void scan(Stretches<T> stretches) {
  using Total = RunningTotal<T>;
  using BlockScan = cub::BlockScan<Total, kThreads>;
  __shared__ typename BlockScan::TempStorage room;
  const int64_t earlier = blockIdx.x % stretches.count;
  const int64_t end = stretches.end();
  Total carried;
  Total unused;
  BlockScan(room).InclusiveSum(threadIdx.x < earlier ? stretches.sums[blockIdx.x - earlier + threadIdx.x] : Total(),
                               unused, carried);
  for (int64_t batch = stretches.first(); batch < end; batch += kBatch) {
    const int64_t first = batch + threadIdx.x * kTermsEach;
    Total totals[kTermsEach];
    for (int at = 0; at < kTermsEach; ++at) {
      totals[at] = first + at < end ? stretches.terms[first + at] : 0;
    }
    Total of_the_batch;
    __syncthreads();
    BlockScan(room).InclusiveSum(totals, totals, of_the_batch);
    for (int at = 0; at < kTermsEach && first + at < end; ++at) {
      stretches.result[first + at] = carried + totals[at];
    }
    carried += of_the_batch;
  }
}

}  // namespace

void scan_on_cuda(const Scan& p, Context& context) {
  if (!p.lines || !p.length) {
    return;
  }
  with_type(p.type, [&](auto zero) {
    using T = decltype(zero);
    const int64_t length = divided_up(p.length, kThreads * kBatch) * kBatch;
    const int64_t count = divided_up(p.length, length);
    REQUIRE(p.lines <= INT32_MAX / count, "there are too many lines");
    const Scratch<RunningTotal<T>> sums(context, p.device, count > 1 ? p.lines * count : 0);
    if (context.has_failed()) {
      return;
    }
    const T* const terms = static_cast<const T*>(p.terms);
    const Stretches<T> stretches = {terms, static_cast<T*>(p.result), sums.data(), p.length, length, count};
    if (count > 1) {
      add_up<<<p.lines * count, kThreads, 0, stream_of(context)>>>(stretches);
    }
    scan<<<p.lines * count, kThreads, 0, stream_of(context)>>>(stretches);
    check(context, cudaGetLastError());
  });
}

}  // namespace onnx_ops
