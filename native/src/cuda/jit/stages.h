// Cutting a program into stages, for a block of threads that takes a tile of edges.
//
// A stage computes one value for the whole tile, and keeps it in shared memory or hands it to a result. All other
// values are computed where they are read, and stay in registers.
#pragma once

#include "program/call.h"

namespace onnx_ops {

constexpr int kBlockThreads = 128;
constexpr int kBlocksAtOnce = 3;  // that share the registers and the memory of a multiprocessor
constexpr int kPack = 4;          // elements

// How the threads share a product with a matrix that is the same for all edges.
struct Tiling {
  int64_t rows, depth, columns;   // of the whole tile's product
  int64_t across, packs, height;  // as in `Product`
  int64_t chunk,
      apart;  // the terms of each sum that are brought to shared memory at a time, and how far apart its rows lie

  int64_t padded_rows() const { return height * (kBlockThreads / across); }
  int64_t padded_columns() const { return across * packs * kPack; }
  int64_t room() const { return padded_rows() * apart + chunk * padded_columns(); }
};

class Stages {
 public:
  // The tile is 0 if no tile fits into so many bytes of shared memory.
  Stages(const Call& call, const std::vector<int>& results, int64_t most_bytes);

  bool is_tiled_product(int step) const;
  Tiling tiling(int step) const;

  int64_t tile = 0;
  int64_t elements = 0;               // of shared memory
  std::vector<int> steps;             // one for each stage, in order
  std::vector<bool> is_kept;          // in shared memory, by step
  std::vector<int64_t> places;        // there
  std::vector<int64_t> chunk_places;  // of a tiled product's operands

 private:
  bool is_long_fold(int step) const;
  bool reads_repeatedly(int reader, int place) const;
  int64_t own_cost(int step) const;
  void choose_kept();
  void note_reads(int step, int stage, std::vector<bool>& seen);
  int64_t longest_tile() const;
  bool place_values();

  const Call& call_;
  std::vector<bool> is_live_;
  std::vector<int> last_stage_;  // that reads each kept value
};

// The operands that hold numbers which the step reads element by element: not tables, indices or starts.
std::vector<int> computed_places(const Step& step);

// The steps that these results need.
std::vector<bool> live_steps(const Call& call, const std::vector<int>& results);

}  // namespace onnx_ops
