#include "cpu/schedule.h"

#include <cstdio>
#include <utility>

#include "cpu/vectors.h"

namespace onnx_ops {
namespace {

constexpr int64_t kFewestBlocks = 32, kMostShares = 32;

// The totals of all tasks. Each result has its spare ones side by side with those of the others.
template <class T>
class Ledger {
 public:
  Ledger(Context& context, const Schedule& schedule, const std::vector<Reduction>& results)
      : schedule_(schedule),
        results_(results),
        rows_(schedule.first_row(1)),
        sums_(context, results[0].device, schedule.spares * rows_ * width_before(results.size())),
        counts_(context, results[0].device, counts_before(results.size())) {}

  Totals<T> of(const Task& task, size_t number) const {
    const Reduction& result = results_[number];
    const int64_t base = schedule_.first_row(task.block);
    int64_t* const counts = result.needs_counts() ? counts_.data() + counts_before(number) : nullptr;
    if (task.spare < 0) {
      return {static_cast<T*>(result.result) + base * result.width, counts ? counts + base : counts, base};
    }
    T* const sums = sums_.data() + (schedule_.spares * width_before(number) + task.spare * result.width) * rows_;
    return {sums, counts ? counts + result.length + task.spare * rows_ : counts, base};
  }

  int64_t height(const Task& task, size_t number) const {
    return std::min(schedule_.first_row(task.block + 1), results_[number].length) - schedule_.first_row(task.block);
  }

  void begin(const Task& task, size_t number) const {
    const Reduction& result = results_[number];
    const Totals<T> totals = of(task, number);
    const int64_t size = height(task, number) * result.width;
    if (result.start == Start::kOnto && task.spare < 0) {
      std::copy_n(static_cast<const T*>(result.initial) + totals.base * result.width, size, totals.sums);
    } else {
      with_operator(result.op, [&](auto by) { std::fill_n(totals.sums, size, identity<by.kOp, T>()); });
    }
    if (totals.counts) {
      std::fill_n(totals.counts, height(task, number), 0);
    }
  }

  // For some rows of the block.
  void merge(const Task& lead, const Task& other, size_t number, int64_t first, int64_t last) const {
    const Totals<T> ours = of(lead, number), theirs = of(other, number);
    const int64_t width = results_[number].width;
    with_operator(results_[number].op, [&](auto by) {
      with_widest_vectors([=]() INLINED {
#pragma omp simd
        for (int64_t at = first * width; at < last * width; ++at) {
          ours.sums[at] = combined<decltype(by)::kOp>(ours.sums[at], theirs.sums[at]);
        }
      });
    });
    for (int64_t row = first; ours.counts && row < last; ++row) {
      ours.counts[row] += theirs.counts[row];
    }
  }

  void finish(const Task& lead, size_t number, int64_t first, int64_t last) const {
    const Reduction result = results_[number];
    const Totals<T> totals = of(lead, number);
    for (int64_t row = first; totals.counts && row < last; ++row) {
      const int64_t count = totals.counts[row], offset = totals.base * result.width;
      if (count && !result.is_mean) {
        continue;
      }
      for (int64_t at = row * result.width; at < (row + 1) * result.width; ++at) {
        totals.sums[at] = result.finished(totals.sums[at], count, offset + at);
      }
    }
  }

 private:
  int64_t width_before(size_t number) const {
    return number ? width_before(number - 1) + results_[number - 1].width : 0;
  }

  int64_t counts_before(size_t number) const {
    if (!number--) {
      return 0;
    }
    return counts_before(number) +
           (results_[number].needs_counts() ? results_[number].length + schedule_.spares * rows_ : 0);
  }

  const Schedule& schedule_;
  const std::vector<Reduction>& results_;
  const int64_t rows_;
  const Scratch<T> sums_;
  const Scratch<int64_t> counts_;
};

// Some rows of one result, in a block that the tasks from `lead` up to `end` shared.
struct Piece {
  size_t lead, end, result;
  int64_t first, last;
};

template <class T>
std::vector<Piece> shared_pieces(const Ledger<T>& ledger, const std::vector<Task>& tasks,
                                 const std::vector<Reduction>& results) {
  std::vector<Piece> pieces;
  for (size_t lead = 0, end = 1; lead < tasks.size(); lead = end++) {
    while (end < tasks.size() && tasks[end].spare >= 0) {
      ++end;
    }
    for (size_t result = 0; !tasks[lead].is_alone && result < results.size(); ++result) {
      const int64_t height = ledger.height(tasks[lead], result);
      const int64_t rows = 4 * kSmallestTask / ((end - lead) * (results[result].width + 1)) + 1;
      for (int64_t first = 0; first < height; first += rows) {
        pieces.push_back({lead, end, result, first, std::min(first + rows, height)});
      }
    }
  }
  return pieces;
}

// So many tasks leave none of 2, 4 or 8 threads idle.
int64_t nearest_power_of_two(int64_t count) {
  int64_t power = 1;
  while (3 * power < 2 * count) {
    power *= 2;
  }
  return power;
}

}  // namespace

int64_t wrapped(Context& context, const char* kind, int64_t position, int64_t length) {
  if (from_front(position, length) >= 0) {
    return position + length;
  }
  if (context.has_failed()) {
    return 0;
  }
  char message[120];
  snprintf(message, sizeof message, "%s %lld is out of data bounds: there are %lld rows", kind,
           static_cast<long long>(position), static_cast<long long>(length));
  context.fail(message);
  return 0;
}

Schedule::Schedule(int64_t length, int64_t row_bytes, bool whole) : length_(length) {
  const int64_t fitting = std::min(kBlockBytes / std::max<int64_t>(row_bytes, 1), length / kFewestBlocks);
  const int64_t rows = whole ? 2 * length : std::max(fitting, length / kMostBlocks);
  while (int64_t(2) << shift <= rows) {
    ++shift;
  }
  blocks = std::max<int64_t>(divided_up(length, int64_t(1) << shift), 1);
  bounds.resize(blocks + 1);
}

// The first half of a counting sort.
bool Schedule::count(Context& context, Indices destinations, int64_t terms) {
  bounds[blocks] = terms;
  if (blocks == 1) {
    return false;
  }
  chunk_ = std::max<int64_t>(1 << 13, divided_up(terms, 64));
  const int64_t chunks = divided_up(terms, chunk_);
  places_.resize(chunks * blocks);
  std::vector<std::pair<int64_t, int64_t>> spans(chunks);  // the first and last block of a chunk that is in order
  in_parallel(context, chunks, [&](int64_t chunk) {
    const Indices keys = destinations;
    const int64_t length = length_, by = shift, first = chunk * chunk_, last = std::min(first + chunk_, terms);
    int64_t counts[2 * kMostBlocks + 2], before = 0;
    std::fill_n(counts, blocks, 0);
    bool is_ordered = true;
    for (int64_t term = first; term < last; ++term) {
      const int64_t block = checked(context, "destination", keys[term], length) >> by;
      ++counts[block];
      is_ordered &= block >= before;
      before = block;
    }
    std::copy_n(counts, blocks, &places_[chunk * blocks]);
    spans[chunk] = {is_ordered ? from_front(keys[first], length) >> by : -1, before};
  });
  for (int64_t block = 0, place = 0; block < blocks; bounds[++block] = place) {
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      place += std::exchange(places_[chunk * blocks + block], place);
    }
  }
  bool is_ordered = true;
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    is_ordered &= spans[chunk].first >= (chunk ? spans[chunk - 1].second : 0);
  }
  return !is_ordered && !context.has_failed();
}

void Schedule::take_places(Indices destinations, int64_t first, int64_t count, int64_t* next, int64_t* places) const {
  const int64_t length = length_, by = shift;
  destinations.with_data([=](const auto* keys) {
    for (int64_t at = 0; at < count; ++at) {
      const int64_t key = keys[first + at];
      places[at] = next[(key < 0 ? key + length : key) >> by]++;
    }
  });
}

void Schedule::cut(int64_t work, int64_t width) {
  // A further task must repay the totals that it clears and that are merged.
  // Copies of a whole result cost the most, as they drive each other out of the cache.
  const int64_t repaying = (blocks == 1 ? 32 : 4) * first_row(1) * width / work;
  const int64_t share = std::max({bounds[blocks] / kMostShares, repaying, kSmallestTask / work, int64_t(1)});
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first = bounds[block], last = bounds[block + 1];
    const int64_t count = nearest_power_of_two((last - first) / share), step = (last - first) / count;
    for (int64_t part = 0; part < count; ++part) {
      const int64_t end = part + 1 < count ? first + (part + 1) * step : last;
      tasks.push_back({block, first + part * step, end, part ? spares++ : -1, count == 1});
    }
  }
}

template <class T>
void run_tasks(Context& context, const Schedule& schedule, const std::vector<Reduction>& results,
               void (*accumulate)(const void*, const Task&, const Totals<T>*), const void* self) {
  const Ledger<T> ledger(context, schedule, results);
  const std::vector<Task>& tasks = schedule.tasks;
  in_parallel(context, tasks.size(), [&](int64_t number) {
    const Task& task = tasks[number];
    std::vector<Totals<T>> totals;
    for (size_t result = 0; result < results.size(); ++result) {
      ledger.begin(task, result);
      totals.push_back(ledger.of(task, result));
    }
    accumulate(self, task, totals.data());
    for (size_t result = 0; task.is_alone && result < results.size(); ++result) {
      ledger.finish(task, result, 0, ledger.height(task, result));
    }
  });
  const std::vector<Piece> pieces = shared_pieces(ledger, tasks, results);
  in_parallel(context, pieces.size(), [&](int64_t number) {
    const auto [lead, end, result, first, last] = pieces[number];
    for (size_t other = lead + 1; other < end; ++other) {
      ledger.merge(tasks[lead], tasks[other], result, first, last);
    }
    ledger.finish(tasks[lead], result, first, last);
  });
}

template void run_tasks(Context&, const Schedule&, const std::vector<Reduction>&,
                        void (*)(const void*, const Task&, const Totals<float>*), const void*);
template void run_tasks(Context&, const Schedule&, const std::vector<Reduction>&,
                        void (*)(const void*, const Task&, const Totals<double>*), const void*);

}  // namespace onnx_ops
