// CumSum on the CPU.
#include "ops/scan.h"

#include "cpu/schedule.h"

namespace onnx_ops {

void scan_on_cpu(const Scan& p, Context& context) {
  if (!p.length) {
    return;
  }
  with_type(p.type, [&](auto zero) {
    using T = decltype(zero);
    const int64_t share = divided_up(kSmallestTask, p.length);
    in_parallel(context, divided_up(p.lines, share), [&](int64_t task) {
      for (int64_t line = task * share; line < std::min((task + 1) * share, p.lines); ++line) {
        const T* const terms = static_cast<const T*>(p.terms) + line * p.length;
        T* const totals = static_cast<T*>(p.result) + line * p.length;
        RunningTotal<T> total = 0;
        for (int64_t at = 0; at < p.length; ++at) {
          total += terms[at];
          totals[at] = total;
        }
      }
    });
  });
}

}  // namespace onnx_ops
