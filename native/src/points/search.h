// Nearest, Radius and Farthest, as docs/reference/custom-ops.md specifies them: reading their inputs.
#pragma once

#include "ort/runtime.h"

namespace onnx_ops {

// Positions that are cut into stretches, one for each cloud.
struct Stretches {
  const int64_t* bounds = nullptr;
  int64_t count = 0, clouds = 0;

  // A bad bound is kept within the positions.
  ON_BOTH int64_t start(int64_t cloud) const {
    return bounds[cloud] < 0 ? 0 : bounds[cloud] < count ? bounds[cloud] : count;
  }

  // -1 before the first cloud, and `clouds` after the last.
  ON_BOTH int64_t cloud_of(int64_t position) const {
    int64_t low = 0, high = clouds + 1;
    while (low < high) {
      const int64_t middle = low + (high - low) / 2;
      if (bounds[middle] > position) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low - 1;
  }
};

struct Points : Stretches {
  const void* coordinates = nullptr;
  int64_t axes = 0;
};

enum class Query { kNearest, kRadius, kFarthest };

// One run of a node. Its shapes have been checked, but not its bounds.
struct PointSearch {
  PointSearch(Context& context, Query query);

  Query query;
  Type type;
  const OrtMemoryInfo* device = nullptr;
  Points points;
  Points queries;  // of Farthest, only the stretches of its result
  int64_t most = 0;
  bool skips_itself = false;
  const void* squared_radius = nullptr;

 private:
  void read_points(Context& context, size_t position, Points& read);
  void read_bounds(Context& context, size_t position, Stretches& read);
};

void search_points_on_cpu(const PointSearch& search, Context& context);
void search_points_on_cuda(const PointSearch& search, Context& context);

}  // namespace onnx_ops
