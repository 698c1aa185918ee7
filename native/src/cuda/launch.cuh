// Running a function for each of many numbers, on the session's CUDA stream.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "ort/runtime.h"

namespace onnx_ops {

inline void check(Context& context, cudaError_t status) { REQUIRE(status == cudaSuccess, cudaGetErrorString(status)); }

inline cudaStream_t stream_of(Context& context) {
  void* stream = nullptr;
  context.succeeds(ort::KernelContext_GetGPUComputeStream(context.handle, &stream));
  return static_cast<cudaStream_t>(stream);
}

template <class Work>
__global__ void for_each_number(int64_t count, Work work) {
  const int64_t stride = int64_t(gridDim.x) * blockDim.x;
  for (int64_t number = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; number < count; number += stride) {
    work(number);
  }
}

// Nothing here waits for the device, so a CUDA graph can capture it.
template <class Work>
void launch(Context& context, int64_t count, Work work) {
  constexpr int kThreads = 256;
  if (!count || context.has_failed()) {
    return;
  }
  for_each_number<<<std::min<int64_t>(divided_up(count, kThreads), 1 << 24), kThreads, 0, stream_of(context)>>>(count,
                                                                                                                work);
  check(context, cudaGetLastError());
}

}  // namespace onnx_ops
