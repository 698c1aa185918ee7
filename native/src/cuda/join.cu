// Join on CUDA.
#include "cuda/launch.cuh"
#include "ops/join.h"

namespace onnx_ops {
namespace {

template <class Bits>
struct Pick {
  Parts p;

  __device__ void operator()(int64_t element) const {
    const int64_t line = element / p.width, column = element % p.width;
    static_cast<Bits*>(p.result)[element] =
        column < p.front_width ? static_cast<const Bits*>(p.front)[line * p.front_width + column]
                               : static_cast<const Bits*>(p.back)[element - (line + 1) * p.front_width];
  }
};

}  // namespace

void join_on_cuda(const Parts& p, Context& context) {
  const int64_t elements = p.lines * p.width;
  p.is_wide ? launch(context, elements, Pick<uint64_t>{p}) : launch(context, elements, Pick<uint32_t>{p});
}

}  // namespace onnx_ops
