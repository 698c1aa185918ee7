// The source of a CUDA kernel for one program and the widths of its rows.
#pragma once

#include <string>

#include "cuda/jit/prelude.cuh"
#include "cuda/program.cuh"

namespace onnx_ops {

constexpr char kKernelName[] = "edge_program";

struct Source {
  std::string text;  // empty if the rows do not fit into so many bytes of shared memory
  int64_t tile, shared_bytes;
};

Source generate(const Call& call, const std::vector<int>& results, int64_t most_bytes);

// Calls with equal signatures have the same source. The first part leaves out the sizes.
struct Signature {
  std::vector<int64_t> program, sizes;
};

Signature signature_of(const Call& call, const std::vector<int>& results);

Arguments arguments_of(const Call& call, const Pass& pass);

}  // namespace onnx_ops
