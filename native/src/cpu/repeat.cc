// RepeatRows on the CPU. Each task fills an equal part of the result.
#include "ops/repeat.h"

#include <algorithm>

namespace onnx_ops {
namespace {

constexpr int64_t kTask = 1 << 15;  // elements

template <class Bits>
void fill(const Repeats p, int64_t first, int64_t last) {
  Bits* const result = static_cast<Bits*>(p.result);
  for (int64_t row = std::upper_bound(p.bounds, p.bounds + p.row_count, first) - p.bounds - 1; first < last; ++row) {
    const Bits* const source = static_cast<const Bits*>(p.rows) + row * p.width;
    for (const int64_t end = std::min(p.bounds[row + 1], last); first < end; ++first) {
      if (p.width == 1) {
        result[first] = *source;
      } else {
        std::copy_n(source, p.width, result + first * p.width);
      }
    }
  }
}

}  // namespace

void repeat_on_cpu(const Repeats& p, Context& context) {
  REQUIRE(std::is_sorted(p.bounds, p.bounds + p.row_count + 1), "a count is negative: the bounds must ascend");
  REQUIRE(p.bounds[0] == 0 && p.bounds[p.row_count] == p.length, "the bounds must run from 0 to the result's length");
  if (!p.width) {
    return;
  }
  const int64_t step = divided_up(kTask, p.width);
  in_parallel(context, divided_up(p.length, step), [&](int64_t task) {
    (p.is_wide ? fill<uint64_t> : fill<uint32_t>)(p, task * step, std::min((task + 1) * step, p.length));
  });
}

}  // namespace onnx_ops
