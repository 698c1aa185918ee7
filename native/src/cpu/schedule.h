// Sharing a reduction among the CPU's threads.
//
// The result is cut into blocks of rows that fit in a core's cache, and the terms are dealt out to their blocks, in
// order. A task then reduces one block. A block that draws a large share of the terms, as a hub does, is shared by
// several tasks, whose totals are merged in order. No cut depends on the number of threads, so no bit does.
#pragma once

#include <algorithm>

#include "ops/reduction.h"

namespace onnx_ops {

constexpr int64_t kBlockBytes = 1 << 17;
constexpr int64_t kSmallestTask = 1 << 15;  // elements

int64_t wrapped(Context& context, const char* kind, int64_t position, int64_t length) __attribute__((cold));

// A position counted from the front. One that is out of range fails the run, which goes on with position 0.
ON_BOTH int64_t checked(Context& context, const char* kind, int64_t position, int64_t length) {
  const bool is_plain = static_cast<uint64_t>(position) < static_cast<uint64_t>(length);
  return is_plain ? position : wrapped(context, kind, position, length);
}

struct Task {
  int64_t block, first, last;  // of the terms, as they came or as dealt out
  int64_t spare;               // which spare totals it fills, or -1 for the result itself
  bool is_alone;
};

class Schedule {
 public:
  static constexpr int64_t kMostBlocks = 1024, kMostDealt = 512;

  // For `length` rows of so many bytes, as one block if they are to stay `whole`.
  Schedule(int64_t length, int64_t row_bytes, bool whole);

  int64_t first_row(int64_t block) const { return std::min(block << shift, length_); }

  // Fills `bounds`. It returns whether the terms must be dealt out, as they are not in the order of their blocks.
  bool count(Context& context, Indices destinations, int64_t terms);

  // Calls `write(the first term, how many, the place of each)` for all terms, up to `kMostDealt` at a time.
  template <class Write>
  void deal(Context& context, Indices destinations, int64_t terms, const Write& write) const {
    in_parallel(context, places_.size() / blocks, [&](int64_t chunk) {
      const int64_t last = std::min((chunk + 1) * chunk_, terms);
      int64_t next[2 * kMostBlocks + 2], places[kMostDealt];
      std::copy_n(&places_[chunk * blocks], blocks, next);
      for (int64_t first = chunk * chunk_; first < last; first += kMostDealt) {
        const int64_t count = std::min(kMostDealt, last - first);
        take_places(destinations, first, count, next, places);
        write(first, count, places);
      }
    });
  }

  // Fills `tasks`, for terms that each take about so much `work`, of which `width` is in the totals.
  void cut(int64_t work, int64_t width);

  int64_t shift = 0, blocks;    // a block has `1 << shift` rows
  std::vector<int64_t> bounds;  // where each block's terms start
  std::vector<Task> tasks;
  int64_t spares = 0;

 private:
  // `next` is the first free place of each block.
  void take_places(Indices destinations, int64_t first, int64_t count, int64_t* next, int64_t* places) const;

  const int64_t length_;
  int64_t chunk_ = 0;            // the terms that one thread deals out
  std::vector<int64_t> places_;  // for each chunk and block
};

// What a task adds its terms into. The first row of both is the result's row `base`.
template <class T>
struct Totals {
  T* sums;
  int64_t* counts;  // if they are needed
  int64_t base;
};

// Runs `accumulate(a task, its totals for each result)` for all tasks, and completes the results.
template <class T>
void run_tasks(Context& context, const Schedule& schedule, const std::vector<Reduction>& results,
               void (*accumulate)(const void* self, const Task&, const Totals<T>*), const void* self);

}  // namespace onnx_ops
