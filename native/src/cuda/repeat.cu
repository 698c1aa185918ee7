// RepeatRows on CUDA. Each element finds its own row, and is 0 if bad bounds give it none.
#include "cuda/launch.cuh"
#include "ops/order.h"
#include "ops/repeat.h"

namespace onnx_ops {
namespace {

template <class Bits>
struct Fill {
  Repeats p;

  __device__ void operator()(int64_t element) const {
    int64_t place = element / p.width, row;
    search<1>(p.bounds + 1, p.row_count, &place, true, &row);
    static_cast<Bits*>(p.result)[element] =
        row < p.row_count ? static_cast<const Bits*>(p.rows)[row * p.width + element % p.width] : 0;
  }
};

}  // namespace

void repeat_on_cuda(const Repeats& p, Context& context) {
  const int64_t elements = p.length * p.width;
  p.is_wide ? launch(context, elements, Fill<uint64_t>{p}) : launch(context, elements, Fill<uint32_t>{p});
}

}  // namespace onnx_ops
