// Compiling source with NVRTC, which comes with CUDA's libraries. It is looked for at run time, so it may be missing.
#pragma once

#include <cuda_runtime.h>

#include <string>

namespace onnx_ops {

struct Compiled {
  cudaKernel_t kernel;  // null if it could not be made
  std::string cause;
};

Compiled compile(const std::string& source, const char* name, int device);

}  // namespace onnx_ops
