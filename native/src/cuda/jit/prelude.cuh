// What every generated kernel starts with.
#pragma once

#include "cuda/atomics.cuh"
#include "program/program.h"
#include "program/sampling.h"

#define ONNX_OPS_QUOTED(...) #__VA_ARGS__
#define ONNX_OPS_EXPANDED(...) ONNX_OPS_QUOTED(__VA_ARGS__)

namespace onnx_ops {

// clang-format off
ALSO_AS_TEXT(kArgumentsText,
// What changes from run to run, for one step. A sample has the height and width of its maps here.
struct Slot {
  void* data;
  unsigned length, width;
};

struct Arguments {
  int64_t edges;
  Count* counts[8];
  Slot slots[128];
};
)
// clang-format on
static_assert(kMostResults == 8 && kMostSteps == 128);

// NVRTC has no standard headers.
constexpr char kStandIns[] = R"(
#define ON_BOTH __device__ __forceinline__
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#if __CUDA_ARCH__ >= 900
#define ONNX_OPS_ADD_AT_ONCE(totals, pack, Vector) atomicAdd(reinterpret_cast<Vector*>(totals), bits_as<Vector>(pack))
#else
#define ONNX_OPS_ADD_AT_ONCE(totals, pack, Vector) add_one_by_one(totals, pack)
#endif
using int64_t = long;
using uint32_t = unsigned;
using uint16_t = unsigned short;
namespace std { using ::pow; using ::sqrt; }
template <class To, class From> ON_BOTH To bits_as(From x) { To result; memcpy(&result, &x, sizeof x); return result; }
template <class T> ON_BOTH T magnitude(T x) { return fabs(x); }
template <class T> ON_BOTH T with_sign_of(T positive, T x) { return copysign(positive, x); }
ON_BOTH unsigned bits_of(float x) { return bits_as<unsigned>(x); }
#define either_apart either
)";

constexpr char kBuildingBlocks[] = R"(
template <int count, class Stored>
ON_BOTH Pack<Stored, count> read(const Stored* first) { return *reinterpret_cast<const Pack<Stored, count>*>(first); }

template <int count, class T>
ON_BOTH void write(T* first, Pack<T, count> pack) { *reinterpret_cast<Pack<T, count>*>(first) = pack; }

// Of a tensor. A negative row gives zeros.
template <int count, class Stored>
ON_BOTH Pack<Stored, count> read_row(const Slot& slot, int64_t row, unsigned width, unsigned column) {
  const Stored* const first = static_cast<const Stored*>(slot.data) + row * width + column;
  __builtin_assume(__isGlobal(first));
  return row < 0 ? Pack<Stored, count>{} : read<count>(first);
}

template <class Index>
ON_BOTH int64_t look_up(const Slot& index, int64_t at, const Slot& table) {
  return from_front(__ldg(static_cast<const Index*>(index.data) + at), table.length);
}

template <int count, class T>
ON_BOTH Pack<T, count> sample(const Slot& maps, int64_t map, const Sampling& sampling, unsigned channels, unsigned channel, T x, T y) {
  const Corners<T> corners(x, y, sampling);
  Pack<T, count> total = {};
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    const bool is_read = map >= 0 && corners.pixels[corner] >= 0;
    const int64_t row = is_read ? map * (sampling.height * sampling.width) + corners.pixels[corner] : -1;
    const Pack<T, count> pixel = read_row<count, T>(maps, row, channels, channel);
#pragma unroll
    for (int at = 0; at < count; ++at) total.values[at] = fma(pixel.values[at], corners.weights[corner], total.values[at]);
  }
  return total;
}

template <Operator op, int team, class T>
ON_BOTH T over_the_team(T total) {
#pragma unroll
  for (int distance = team / 2; distance; distance /= 2) total = combined<op>(total, __shfl_xor_sync(~0u, total, distance));
  return total;
}

// The terms of neighbouring edges. Those that share a destination are combined before they are handed over.
template <Operator op, int run, int count, class T>
ON_BOTH void reduce(const Pack<T, count> (&terms)[run], const int64_t (&rows)[run], const Slot& result, unsigned width,
                    unsigned column, Count* counts, bool is_mean) {
  Pack<T, count> total;
  unsigned held = 0;
#pragma unroll
  for (int member = 0; member < run; ++member) {
#pragma unroll
    for (int at = 0; at < count; ++at) {
      total.values[at] = held ? combined<op>(total.values[at], terms[member].values[at]) : terms[member].values[at];
    }
    ++held;
    const int64_t row = rows[member];
    if (member + 1 < run && rows[member + 1 < run ? member + 1 : 0] == row) continue;
    if (row >= 0) {
      hand_over<op>(static_cast<T*>(result.data) + row * width + column, total);
      if (counts && !column && (is_mean || !counts[row])) atomicAdd(counts + row, Count(held));
    }
    held = 0;
  }
}

// One thread's part of a product: `height` rows by `packs` packs of four columns. `across` threads share each row.
template <class T, int threads, int height, int packs, int across>
struct Product {
  T totals[height][packs][4] = {};

  ON_BOTH unsigned row_of(int number) const { return threadIdx.x / across + number * (threads / across); }
  ON_BOTH unsigned column_of(int pack) const { return (pack * across + threadIdx.x % across) * 4; }

  // `depth` terms of each sum, from rows that lie `apart`.
  template <int depth, int apart>
  ON_BOTH void add(const T* rows, const T* matrix) {
#pragma unroll 2
    for (int first = 0; first < depth; first += 4) {
      Pack<T, 4> factors[height];
#pragma unroll
      for (int row = 0; row < height; ++row) factors[row] = read<4>(rows + row_of(row) * apart + first);
#pragma unroll
      for (int term = 0; term < 4; ++term) {
#pragma unroll
        for (int pack = 0; pack < packs; ++pack) {
          const Pack<T, 4> weights = read<4>(matrix + (first + term) * (packs * across * 4) + column_of(pack));
#pragma unroll
          for (int at = 0; at < 4 * height; ++at) {
            T& total = totals[at / 4][pack][at % 4];
            total = fma(factors[at / 4].values[term], weights.values[at % 4], total);
          }
        }
      }
    }
  }

  template <int rows, int columns>
  ON_BOTH void write_to(T* result) const {
#pragma unroll
    for (int part = 0; part < height * packs; ++part) {
      const T(&four)[4] = totals[part / packs][part % packs];
      const unsigned row = row_of(part / packs), column = column_of(part % packs);
      if (row >= rows || column >= columns) continue;
      if (columns % 4 == 0) {
        write<4, T>(result + row * columns + column, {four[0], four[1], four[2], four[3]});
      } else {
#pragma unroll
        for (int at = 0; at < 4; ++at) {
          if (column + at < columns) result[row * columns + column + at] = four[at];
        }
      }
    }
  }
};
)";

#define ONNX_OPS_TEXT(name, operands, format, kind, value) \
  "template <class T> ON_BOTH T apply_" #name "(T a, T b = 0, T c = 0) { return " #value "; }\n"
constexpr char kFormulas[] = ONNX_OPS_FOR_EACH_FUNCTION(ONNX_OPS_TEXT);
#undef ONNX_OPS_TEXT

constexpr const char* kPrelude[] = {kStandIns,      ONNX_OPS_EXPANDED(ONNX_OPS_FROM_CUDAS_LIBRARY),
                                    kHalfText,      kTangentText,
                                    kEitherText,    kFormulas,
                                    kOperatorText,  kReadingText,
                                    kAtomicsText,   kSamplingText,
                                    kArgumentsText, kBuildingBlocks};

}  // namespace onnx_ops
