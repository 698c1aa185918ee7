// Where `sample` reads a map, and with which weights. It follows PyTorch's bilinear `grid_sample`.
#pragma once

#include "ort/runtime.h"

namespace onnx_ops {

// clang-format off
ALSO_AS_TEXT(kSamplingText,
struct Sampling {
  int height, width;
  bool aligns_corners, repeats_border;
};

// The two pixels on either side of a coordinate, along one axis.
template <class T>
struct Neighbours {
  ON_BOTH Neighbours(T coordinate, int length, const Sampling& sampling) {
    const T last = T(length - 1);
    T place = sampling.aligns_corners ? (coordinate + 1) * (last / 2) : (coordinate + 1) * (T(length) / 2) - T(0.5);
    if (sampling.repeats_border) {
      place = place > 0 ? (place < last ? place : last) : 0;
    }
    const bool is_near = place > -2 && place < last + 2;
    const int truncated = int(is_near ? place : T(-2));
    first = truncated - (is_near && T(truncated) > place);
    // Far outside, the weights only multiply zeros. An infinite coordinate must still give NaN.
    weights[1] = place - (is_near ? T(first) : place);
    weights[0] = 1 - weights[1];
  }

  int first;
  T weights[2];
};

// The four pixels around a point. One that lies outside the map is -1, and counts as zeros.
template <class T>
struct Corners {
  ON_BOTH Corners(T x, T y, const Sampling& sampling) {
    const Neighbours<T> across(x, sampling.width, sampling);
    const Neighbours<T> down(y, sampling.height, sampling);
    for (int corner = 0; corner < 4; ++corner) {
      const unsigned row = down.first + corner / 2;
      const unsigned column = across.first + corner % 2;
      const bool is_inside = row < unsigned(sampling.height) && column < unsigned(sampling.width);
      pixels[corner] = is_inside ? int(row * sampling.width + column) : -1;
      weights[corner] = down.weights[corner / 2] * across.weights[corner % 2];
    }
  }

  int pixels[4];
  T weights[4];
};
)
// clang-format on

}  // namespace onnx_ops
