// Sharing a reduction among the CPU's threads.
//
// The result is cut into blocks of rows that fit in a core's cache, and the terms are dealt out to their blocks, in
// order. A task then reduces one block. A block that draws a large share of the terms, as a hub does, is shared by
// several tasks, whose totals are merged in order. No cut depends on the number of threads, so no bit does.
#pragma once

#include <algorithm>

#include "reduction.h"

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
  static constexpr int64_t kMostBlocks = 1024;

  // For `length` rows of so many bytes, as one block if they are to stay `whole`.
  Schedule(int64_t length, int64_t row_bytes, bool whole);

  int64_t first_row(int64_t block) const { return std::min(block << shift, length_); }

  // Fills `bounds`. It returns whether the terms must be dealt out, as they are not in the order of their blocks.
  bool count(Context& context, Indices destinations, int64_t terms);

  // Calls `write(a term, its place, its destination)` for each. Every thread has its own copy of `write`.
  template <class Write>
  void deal(Context& context, Indices destinations, int64_t terms, const Write& shared) const {
    in_parallel(context, places_.size() / blocks, [&](int64_t chunk) {
      const Write write = shared;  // copies stay in registers while memory is written
      const Indices keys = destinations;
      const int64_t length = length_, by = shift, last = std::min((chunk + 1) * chunk_, terms);
      int64_t next[2 * kMostBlocks + 2];
      std::copy_n(&places_[chunk * blocks], blocks, next);
      for (int64_t term = chunk * chunk_; term < last; ++term) {
        const int64_t destination = from_front(keys[term], length);
        write(term, next[destination >> by]++, destination);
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
