// This is how GCC is told to honour `multiply_add`.
#ifndef __clang__
#pragma GCC optimize("fp-contract=fast")
#endif

#include "cpu/dense.h"

#include "cpu/vectors.h"

namespace onnx_ops {
namespace {

template <class T, int bytes>
struct Simd {
  typedef T Vector __attribute__((vector_size(bytes)));
  static constexpr int kWidth = bytes / sizeof(T);

  static ON_BOTH Vector loaded(const T* source) {
    Vector vector;
    memcpy(&vector, source, bytes);
    return vector;
  }

  static ON_BOTH void store(Vector vector, T* line) { memcpy(line, &vector, bytes); }
};

// Some rows, times a matrix of `depth` by `columns`.
template <class T, int height>
struct Block {
  const T* rows[height];
  int64_t row_count;  // the others only fill the block
  const T* matrix;
  int64_t depth, columns;
  T* filled;
};

// So many vectors of each row of the result stay in registers. The last vector of a row overlaps the one before it.
// A row that is shorter than a vector overruns into the next, which is written later.
template <int bytes, int vectors, class T, int height>
ON_BOTH void multiply_columns(const Block<T, height>& block, int64_t first_column) {
  using S = Simd<T, bytes>;
  const int64_t last_start = std::max<int64_t>(block.columns - S::kWidth, 0);
  int64_t starts[vectors];
  written_out<vectors>([&](int part) INLINED { starts[part] = std::min(first_column + part * S::kWidth, last_start); });
  typename S::Vector totals[height][vectors] = {};
  ONE_AT_A_TIME
  for (int64_t term = 0; term < block.depth; ++term) {
    typename S::Vector weights[vectors];
    const T* const line = block.matrix + term * block.columns;
    written_out<vectors>([&](int part) INLINED { weights[part] = S::loaded(line + starts[part]); });
    written_out<height>([&](int row) INLINED {
      const typename S::Vector factor = block.rows[row][term] - typename S::Vector();
      written_out<vectors>([&](int part)
                               INLINED { totals[row][part] = multiply_add(factor, weights[part], totals[row][part]); });
    });
  }
  written_out<height>([&](int row) INLINED {
    if (row >= block.row_count) {
      return;
    }
    written_out<vectors>(
        [&](int part) INLINED { S::store(totals[row][part], block.filled + row * block.columns + starts[part]); });
  });
}

template <int bytes, class T, int height>
ON_BOTH void multiply_block(const Block<T, height>& block) {
  constexpr int kWidth = Simd<T, bytes>::kWidth;
  for (int64_t column = 0; column < block.columns;) {
    const int64_t left = divided_up(block.columns - column, kWidth);
    if (left == 1) {
      return multiply_columns<bytes, 1>(block, column);
    } else if (left == 2 || left == 4) {
      multiply_columns<bytes, 2>(block, column);
      column += 2 * kWidth;
    } else {
      multiply_columns<bytes, 3>(block, column);
      column += 3 * kWidth;
    }
  }
}

// All the rows of these edges share the matrix.
template <int bytes, int height, class T>
ON_BOTH void multiply_edges(const Instruction& step, Rows<T> rows, const T* matrix, T* filled, int64_t edge,
                            int64_t end) {
  Block<T, height> block = {{}, 0, matrix, step.count, step.inner, filled + edge * step.width};
  const bool asks_ahead = rows.is_scattered() && step.outer == 1;
  int64_t line = 0;
  while (edge < end) {
    block.row_count = 0;
    written_out<height>([&](int row) INLINED {
      if (edge == end) {
        block.rows[row] = block.rows[0];
        return;
      }
      block.rows[row] = rows[edge] + line * block.depth;
      ++block.row_count;
      ONE_AT_A_TIME
      for (int64_t at = 0; asks_ahead && at < block.depth; at += kLanes<T>) {
        fetch_line(rows.coming(edge) + at);
      }
      if (++line == step.outer) {
        line = 0;
        ++edge;
      }
    });
    multiply_block<bytes>(block);
    block.filled += height * block.columns;
  }
}

template <int bytes, class T>
ON_BOTH void sample_point(const Corners<T>& corners, const T* map, int64_t channels, T* filled) {
  using S = Simd<T, bytes>;
  const bool is_inside = (corners.pixels[0] | corners.pixels[3]) >= 0;
  ONE_AT_A_TIME
  for (int64_t done = 0; channels >= S::kWidth && done < channels; done += S::kWidth) {
    const int64_t first = std::min(done, channels - S::kWidth);
    typename S::Vector total = {};
    written_out<4>([&](int corner) INLINED {
      const bool is_read = is_inside || corners.pixels[corner] >= 0;
      const auto pixel = is_read ? S::loaded(map + corners.pixels[corner] * channels + first) : typename S::Vector();
      total = multiply_add(pixel, corners.weights[corner] - typename S::Vector(), total);
    });
    S::store(total, filled + first);
  }
  ONE_AT_A_TIME
  for (int64_t channel = 0; channels < S::kWidth && channel < channels; ++channel) {
    T total = 0;
    written_out<4>([&](int corner) INLINED {
      const T pixel = corners.pixels[corner] >= 0 ? map[corners.pixels[corner] * channels + channel] : 0;
      total = multiply_add(pixel, corners.weights[corner], total);
    });
    filled[channel] = total;
  }
}

}  // namespace

template <class T>
void multiply(const Instruction& step, Rows<T> rows, const T* const* matrices, bool is_shared, T* filled,
              int64_t edges) {
  const int64_t together = is_shared ? edges : 1;
  with_vector_bytes([=, &step](auto bytes) INLINED {
    constexpr int kHeight = bytes == 64 ? 8 : 4;  // with AVX-512 there are twice the registers
    for (int64_t edge = 0; edge < edges; edge += together) {
      if (together * step.outer > 2) {
        multiply_edges<bytes, kHeight>(step, rows, matrices[edge], filled, edge, edge + together);
      } else {
        multiply_edges<bytes, 1>(step, rows, matrices[edge], filled, edge, edge + together);
      }
    }
  });
}

template <class T>
void sample(const Instruction& step, Rows<T> points, Positions maps, T* filled, int64_t edges) {
  const Sampling sampling = step.sampling;
  const int64_t count = step.count, channels = step.inner;
  const int64_t map_size = int64_t(sampling.height) * sampling.width * channels;
  const T* const first_map = static_cast<const T*>(step.data);
  with_vector_bytes([=](auto bytes) INLINED {
    for (int64_t edge = 0; edge < edges; ++edge) {
      ONE_AT_A_TIME
      for (int64_t point = 0; point < count; ++point) {
        const Corners<T> corners(points[edge][2 * point], points[edge][2 * point + 1], sampling);
        sample_point<bytes>(corners, first_map + maps[edge] * map_size, channels,
                            filled + (edge * count + point) * channels);
      }
    }
  });
}

template void multiply(const Instruction&, Rows<float>, const float* const*, bool, float*, int64_t);
template void multiply(const Instruction&, Rows<double>, const double* const*, bool, double*, int64_t);
template void sample(const Instruction&, Rows<float>, Positions, float*, int64_t);
template void sample(const Instruction&, Rows<double>, Positions, double*, int64_t);

}  // namespace onnx_ops
