// Within on CUDA. The limits travel as a launch's arguments, which takes no copy to the device.
#include "cuda/launch.cuh"
#include "ops/within.h"

namespace onnx_ops {
namespace {

constexpr int64_t kPartsInALaunch = 2;  // as in a list of edges

template <class T>
struct FindStrays {
  const T* numbers;
  int64_t first, length, lows[kPartsInALaunch], high;
  bool must_ascend;
  bool* result;

  __device__ void operator()(int64_t number) const {
    const int64_t at = first + number, low = number < length ? lows[0] : lows[1];
    if (numbers[at] < low || numbers[at] > high || (must_ascend && at && numbers[at] < numbers[at - 1])) {
      *result = false;
    }
  }
};

template <class T>
void find_strays(const Within& p, const T* numbers, Context& context) {
  for (int64_t part = 0; part < p.parts; part += kPartsInALaunch) {
    const int64_t parts = std::min(kPartsInALaunch, p.parts - part);
    const FindStrays<T> find = {numbers, part * p.length, p.length, {p.lows[part], p.lows[part + parts - 1]},
                                p.high,  p.must_ascend,   p.result};
    launch(context, parts * p.length, find);
  }
}

}  // namespace

void within_on_cuda(const Within& p, Context& context) {
  check(context, cudaMemsetAsync(p.result, true, sizeof *p.result, stream_of(context)));
  p.with_numbers([&](const auto* numbers) { find_strays(p, numbers, context); });
}

}  // namespace onnx_ops
