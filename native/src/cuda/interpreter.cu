// Interpreting an EdgeProgram on CUDA. A block of threads takes a tile of edges, whose registers stay in shared memory.
// A bad index reads zeros, and its term is left out.
#include <cuda_pipeline.h>

#include <utility>

#include "cuda/program.cuh"
#include "cuda/totals.cuh"
#include "program/plan.h"

namespace onnx_ops {
namespace {

constexpr int kThreads = 64;
constexpr int64_t kRegisterBytes = 12 << 10, kSharedBytes = 48 << 10;
constexpr int64_t kEnoughBlocks = 2048;  // to fill a large device
constexpr int64_t kShortestTile = 32;
constexpr int64_t kSpilledBytes = 1 << 26;  // for rows that are too wide for shared memory
constexpr int kOrdersAtOnce = 28;
constexpr uint32_t kBadRow = UINT32_MAX;

// An instruction, with all that it refers to at hand. The first orders have none, and each note a lookup's rows.
struct Order {
  Instruction step;
  Lookup lookup;
  int filled, rows, operands[3];  // places in the registers
  bool is_number[3];
  bool looks_up, waits;  // for the orders before it, in all threads
  uint8_t pack;          // the elements that a thread takes at a time
};

struct Orders {
  Order orders[kOrdersAtOnce];
};

constexpr Plan::Habits kOnCuda = {INT64_MAX, 0, false, true, INT64_MAX};

struct Job {
  Orders first;
  const Order* all;  // if there are more
  int count, tile, footprint;
  int64_t edges;
  void* spilled;
  Reduction reductions[kMostResults];
  Count* counts[kMostResults];
};

// Orders reach the device as the arguments of launches, which a CUDA graph can capture.
struct Upload {
  Orders some;
  Order* all;

  __device__ void operator()(int64_t number) const { all[number] = some.orders[number]; }
};

// To shared memory, through the first-level cache. Past it, all blocks would queue for a weight's row, or a hub's.
template <class Moved>
__device__ void start_copying(Moved* filled, const Moved* source) {
#if __CUDA_ARCH__ >= 800
  const unsigned place = __cvta_generic_to_shared(filled);
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(place), "l"(source), "n"(sizeof(Moved)) : "memory");
#else
  *filled = *source;
#endif
}

template <int length>
using Length = std::integral_constant<int, length>;

template <class T>
struct Tile {
  static constexpr int kPack = 16 / sizeof(T);
  using Wide = Pack<T, kPack>;

  T* registers;
  int64_t first;
  unsigned edges;

  __device__ static bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }

  __device__ uint32_t* rows_of(const Order& order) const { return reinterpret_cast<uint32_t*>(registers + order.rows); }

  // Calls `visit` with the order's pack as a type.
  template <class Visit>
  __device__ static void with_pack(const Order& order, Visit visit) {
    if (order.pack == kPack) {
      return visit(Length<kPack>());
    }
    if (order.pack == 2) {
      return visit(Length<2>());
    }
    visit(Length<1>());
  }

  __device__ void look_up(const Order& order) const {
    for (unsigned edge = threadIdx.x; edge < edges; edge += kThreads) {
      const int64_t row = from_front(order.lookup[first + edge], order.lookup.length);
      rows_of(order)[edge] = row < 0 ? kBadRow : row;
    }
  }

  // With shared memory, the threads go on while the rows are on their way.
  template <int pack>
  __device__ void load_packs(const Order& order, bool is_shared) const {
    using Moved = Pack<T, pack>;
    const unsigned packs = order.step.width / pack;
    const Moved* const table = static_cast<const Moved*>(order.step.data);
    const uint32_t* const rows = rows_of(order);
    Moved* const filled = reinterpret_cast<Moved*>(registers + order.filled);
#pragma unroll 2
    for (unsigned at = threadIdx.x; at < edges * packs; at += kThreads) {
      const uint32_t row = rows[at / packs];
      const Moved* const source = table + uint64_t(row) * packs + at % packs;
      if (row != kBadRow && is_shared) {
        start_copying(filled + at, source);
      } else {
        filled[at] = row == kBadRow ? Moved{} : *source;
      }
    }
  }

  __device__ void load(const Order& order, bool is_shared) const {
    const unsigned width = order.step.width;
    if (order.step.type != kHalf && order.step.type != kBool) {
      return with_pack(order, [&](auto pack) { load_packs<decltype(pack)::value>(order, is_shared); });
    }
#pragma unroll 4
    for (unsigned at = threadIdx.x; at < edges * width; at += kThreads) {
      const uint32_t row = rows_of(order)[at / width];
      const int64_t element = int64_t(row) * width + at % width;
      registers[order.filled + at] = row == kBadRow ? 0 : number_at<T>(order.step.data, order.step.type, element);
    }
  }

  __device__ void apply(const Order& order) const {
    with_formula(order.step.function, [&](auto formula) {
      using F = decltype(formula);
      const unsigned size = edges * order.step.width;
#pragma unroll 1
      for (unsigned at = threadIdx.x * kPack; at < size; at += kThreads * kPack) {
        auto operand = [&](int place) {
          return *reinterpret_cast<const Wide*>(registers + order.operands[place] + (order.is_number[place] ? 0 : at));
        };
        Wide a = operand(0);
        const Wide b = F::kOperands > 1 ? operand(1) : a, c = F::kOperands > 2 ? operand(2) : a;
        for (int lane = 0; lane < kPack; ++lane)
          a.values[lane] = F::of(a.values[lane], b.values[lane], c.values[lane]);
        *reinterpret_cast<Wide*>(registers + order.filled + at) = a;
      }
    });
  }

  // Spreads, slices and joins.
  template <int pack>
  __device__ void move_packs(const Order& order) const {
    using Moved = Pack<T, pack>;
    const Instruction& step = order.step;
    const unsigned packs = step.width / pack, length = packs / step.outer;
    const unsigned count = step.count / pack, inner = step.inner / pack;
    const T* const single = registers + order.operands[0];
    const Moved* const front = reinterpret_cast<const Moved*>(single);
    const Moved* const back = reinterpret_cast<const Moved*>(registers + order.operands[1]);
    for (unsigned at = threadIdx.x; at < edges * packs; at += kThreads) {
      const unsigned line = at / length, column = at % length;
      Moved moved;
      if (step.action == Action::kJoin) {
        moved = column < count ? front[line * count + column] : back[line * inner + column - count];
      } else if (step.action == Action::kSlice) {
        moved = front[line * count + inner + column];
      } else if (step.inner > 1) {
        moved = front[line * inner + column % inner];
      } else {
        for (int lane = 0; lane < pack; ++lane) {
          moved.values[lane] = single[line];
        }
      }
      reinterpret_cast<Moved*>(registers + order.filled)[at] = moved;
    }
  }

  // A team of neighbouring threads for each sum, with as many members as there are threads to spare.
  template <int pack>
  __device__ void sum_packs(const Order& order) const {
    using Read = Pack<T, pack>;
    const unsigned sums = edges * order.step.width, inner = order.step.inner, packs = order.step.count / pack;
    unsigned team = 1;
    while (inner == 1 && team < 32 && 2 * team <= packs && (team < 8 || 2 * team * sums <= kThreads)) {
      team *= 2;
    }
    const Read *const terms = reinterpret_cast<const Read*>(registers + order.operands[0]),
                      *const factors = reinterpret_cast<const Read*>(registers + order.operands[1]);
    const unsigned member = threadIdx.x & (team - 1), shift = __ffs(team) - 1;
    for (unsigned batch = 0; batch < sums; batch += kThreads >> shift) {
      const unsigned sum = batch + (threadIdx.x >> shift),
                     start = inner == 1 ? sum * packs : sum / inner * packs * inner + sum % inner;
      T total = 0;
      for (unsigned at = member; sum < sums && at < packs; at += team) {
        const Read term = terms[start + at * inner], factor = factors[start + at * inner];
        for (int lane = 0; lane < pack; ++lane) {
          add_summand(order.step.summand, term.values[lane], factor.values[lane], total);
        }
      }
      for (unsigned distance = team / 2; distance; distance /= 2) {
        total += __shfl_xor_sync(~0u, total, distance);
      }
      if (sum < sums && !member) {
        registers[order.filled + sum] = total;
      }
    }
  }

  // Fills a register with `compute(an edge of the tile, a place in its row)`.
  template <class Compute>
  __device__ void fill(const Order& order, Compute compute) const {
    const unsigned width = order.step.width;
    for (unsigned at = threadIdx.x; at < edges * width; at += kThreads) {
      registers[order.filled + at] = compute(at / width, at % width);
    }
  }

  __device__ void gather(const Order& order) const {
    const Instruction& step = order.step;
    fill(order, [&](unsigned edge, unsigned at) {
      const int64_t position = step.among[int64_t(rows_of(order)[edge]) * step.count + at / step.inner];
      const int64_t row = from_front(position, step.among.length);
      return row < 0 ? T() : number_at<T>(step.data, step.type, row * step.inner + at % step.inner);
    });
  }

  __device__ void sample(const Order& order) const {
    const Instruction& step = order.step;
    fill(order, [&](unsigned edge, unsigned at) {
      const T* const point = registers + order.operands[0] + 2 * (edge * step.count + at / step.inner);
      const Corners<T> corners(point[0], point[1], step.sampling);
      const uint32_t map = rows_of(order)[edge];
      const int64_t first_pixel = int64_t(map) * step.sampling.height * step.sampling.width;
      T total = 0;
      for (int corner = 0; corner < 4; ++corner) {
        const bool is_read = map != kBadRow && corners.pixels[corner] >= 0;
        const int64_t element = (first_pixel + corners.pixels[corner]) * step.inner + at % step.inner;
        total = fma(is_read ? static_cast<const T*>(step.data)[element] : T(), corners.weights[corner], total);
      }
      return total;
    });
  }

  __device__ void multiply(const Order& order) const {
    const Instruction& step = order.step;
    const unsigned size = step.count * step.inner;
    fill(order, [&](unsigned edge, unsigned at) {
      const bool is_in_place = step.operands[1] < 0;
      if (is_in_place && rows_of(order)[edge] == kBadRow) {
        return T();
      }
      const T* const matrix = is_in_place ? static_cast<const T*>(step.data) + uint64_t(rows_of(order)[edge]) * size
                                          : registers + order.operands[1] + edge * size;
      const T* const row = registers + order.operands[0] + (edge * step.outer + at / step.inner) * step.count;
      const T* const column = matrix + at % step.inner;
      T total = 0;
#pragma unroll 8
      for (int term = 0; term < step.count; ++term)
        total = fma(row[term], column[term * step.inner], total);
      return total;
    });
  }

  __device__ void swap(const Order& order) const {
    const Instruction& step = order.step;
    fill(order, [&](unsigned edge, unsigned at) {
      const unsigned line = at / step.inner;
      const unsigned block = line / step.count / step.across;
      const unsigned source = (block * step.count + line % step.count) * step.across + line / step.count % step.across;
      return registers[order.operands[0] + edge * step.width + source * step.inner + at % step.inner];
    });
  }

  __device__ void take_extremes(const Order& order) const {
    const Instruction& step = order.step;
    with_operator(step.op, [&](auto by) {
      constexpr Operator op = decltype(by)::kOp;
      fill(order, [&](unsigned edge, unsigned at) {
        const T* const terms =
            registers + order.operands[0] + (edge * step.outer + at / step.inner) * step.count * step.inner;
        T extreme = identity<op, T>();
        for (int term = 0; term < step.count; ++term) {
          extreme = combined<op>(extreme, terms[term * step.inner + at % step.inner]);
        }
        return extreme;
      });
    });
  }

  __device__ void store(const Order& order, T* result) const {
    const unsigned size = edges * order.step.width;
    T* const lines = result + first * order.step.width;
    const T* const source = registers + order.operands[0];
    const unsigned in_packs = is_aligned(lines) ? size / kPack * kPack : 0;
    for (unsigned at = threadIdx.x * kPack; at < in_packs; at += kThreads * kPack) {
      *reinterpret_cast<Wide*>(lines + at) = *reinterpret_cast<const Wide*>(source + at);
    }
    for (unsigned at = in_packs + threadIdx.x; at < size; at += kThreads) {
      lines[at] = source[at];
    }
  }

  // A thread takes a few columns of a few neighbouring edges, and combines those that share a destination first.
  template <Operator op, int pack>
  __device__ void reduce_packs(const Order& order, const Reduction& result, Count* counts) const {
    using Term = Pack<T, pack>;
    const unsigned packs = order.step.width / pack, run = (edges - 1) / max(1u, kThreads / packs) + 1;
    const Term* const terms = reinterpret_cast<const Term*>(registers + order.operands[0]);
    for (unsigned at = threadIdx.x; at < (edges + run - 1) / run * packs; at += kThreads) {
      const unsigned start = at / packs * run, column = at % packs, head = column * pack / order.step.inner;
      Term total;
      uint32_t held = kBadRow, count = 0;
      auto release = [&] {
        if (held == kBadRow) {
          return;
        }
        hand_over<op>(static_cast<T*>(result.result) + (uint64_t(held) * packs + column) * pack, total);
        if (!column) {
          count_terms(result, counts, held, count);
        }
      };
      for (unsigned edge = start; edge < min(start + run, edges); ++edge, ++count) {
        const uint32_t destination = rows_of(order)[edge];
        if (destination != held) {
          release();
          held = destination;
          count = 0;
        }
        const Term term = terms[edge * packs + column];
        const bool is_scaled = op == Operator::kSum && order.step.operands[1] >= 0;
        const T factor = is_scaled ? registers[order.operands[1] + edge * order.step.outer + head] : 1;
        for (int lane = 0; lane < pack; ++lane) {
          const T value = term.values[lane] * factor;
          total.values[lane] = count ? combined<op>(total.values[lane], value) : value;
        }
      }
      release();
    }
  }

  __device__ void reduce(const Order& order, const Reduction& result, Count* counts) const {
    with_operator(result.op, [&](auto by) {
      constexpr Operator op = decltype(by)::kOp;
      with_pack(order, [&](auto pack) { reduce_packs<op, decltype(pack)::value>(order, result, counts); });
    });
  }

  __device__ void execute(const Order& order, const Job& job, bool is_shared) const {
    if (order.looks_up) {
      return look_up(order);
    }
    switch (order.step.action) {
      case Action::kNumber:
        if (threadIdx.x < kPack) {
          registers[order.filled + threadIdx.x] = number_at<T>(order.step.data, order.step.type, 0);
        }
        return;
      case Action::kLoad:
        return load(order, is_shared);
      case Action::kApply:
        return apply(order);
      case Action::kGather:
        return gather(order);
      case Action::kSample:
        return sample(order);
      case Action::kMatMul:
        return multiply(order);
      case Action::kSwap:
        return swap(order);
      case Action::kFold:
        if (order.step.op != Operator::kSum) {
          return take_extremes(order);
        }
        return with_pack(order, [&](auto pack) { sum_packs<decltype(pack)::value>(order); });
      case Action::kStore:
        return store(order, static_cast<T*>(order.step.stored));
      case Action::kReduce:
        return reduce(order, job.reductions[order.step.reduction], job.counts[order.step.reduction]);
      default:
        return with_pack(order, [&](auto pack) { move_packs<decltype(pack)::value>(order); });
    }
  }
};

// A plain job has few orders, and registers in shared memory. Knowing so lets the compiler use quicker instructions.
template <class T, bool is_plain>
__global__ void __launch_bounds__(kThreads) run_tiles(const __grid_constant__ Job job) {
  extern __shared__ __align__(16) char shared[];
  const bool is_shared = is_plain || !job.spilled;
  T* const registers =
      is_shared ? reinterpret_cast<T*>(shared) : static_cast<T*>(job.spilled) + int64_t(blockIdx.x) * job.footprint;
  for (int64_t first = int64_t(blockIdx.x) * job.tile; first < job.edges; first += int64_t(gridDim.x) * job.tile) {
    const Tile<T> tile = {registers, first, static_cast<unsigned>(min(int64_t(job.tile), job.edges - first))};
    for (int number = 0; number < job.count; ++number) {
      const Order& order = is_plain ? job.first.orders[number] : job.all[number];
      if (order.waits) {
        __pipeline_commit();
        __pipeline_wait_prior(0);
        __syncthreads();
      }
      tile.execute(order, job, is_shared);
    }
  }
}

// The longest pack that divides a run of elements, and that a tensor's address allows.
template <class T>
int longest_pack(int64_t run, const void* data = nullptr) {
  int pack = Tile<T>::kPack;
  while (pack > 1 && (run % pack || reinterpret_cast<uintptr_t>(data) % (pack * sizeof(T)))) {
    pack /= 2;
  }
  return pack;
}

template <class T>
int pack_of(const Instruction& step, const Plan& plan) {
  if (step.action == Action::kLoad) {
    return longest_pack<T>(step.width, step.data);
  }
  if (step.action == Action::kReduce) {
    return longest_pack<T>(step.inner, plan.reductions[step.reduction].result);
  }
  if (step.action == Action::kFold) {
    return longest_pack<T>(step.inner == 1 ? step.count : 1);
  }
  if (step.action == Action::kSpread) {
    return longest_pack<T>(step.inner == 1 ? step.count : step.inner);
  }
  return longest_pack<T>(step.count | step.inner | step.width / std::max(step.outer, 1));
}

// Each lookup notes a tile's rows after the registers. Loads follow one another without waiting.
template <class T>
std::vector<Order> orders_of(const Plan& plan, const std::vector<int64_t>& places, int64_t tile) {
  std::vector<Order> orders;
  for (const Lookup& lookup : plan.lookups) {
    Order order = {{}, lookup};
    order.looks_up = true;
    order.waits = orders.empty();
    order.rows = places.back() + orders.size() * tile;
    orders.push_back(order);
  }
  bool is_loading = false;
  for (const Instruction& step : plan.instructions) {
    if (!step.width && step.action != Action::kNumber) {
      continue;
    }
    const bool loads = step.action == Action::kLoad || step.action == Action::kNumber;
    Order order = {step};
    order.filled = step.slot < 0 ? 0 : places[step.slot];
    order.rows = places.back() + step.lookup * tile;
    order.waits = !(std::exchange(is_loading, loads) && loads);
    order.pack = pack_of<T>(step, plan);
    for (int place = 0; place < 3 && step.operands[place] >= 0; ++place) {
      const Instruction& operand = plan.instructions[step.operands[place]];
      order.operands[place] = places[operand.slot];
      order.is_number[place] = operand.action == Action::kNumber;
    }
    orders.push_back(order);
  }
  return orders;
}

template <class T>
void run_edges(const Plan& plan, Job& job, Context& context) {
  const OrtMemoryInfo* const device = plan.device;
  const int64_t lookups = plan.lookups.size(), fitting = kRegisterBytes / sizeof(T) / (plan.footprint() + lookups);
  const int64_t tile = std::clamp<int64_t>(fitting, 1, std::max(divided_up(plan.edges, kEnoughBlocks), kShortestTile));
  const std::vector<int64_t> places = plan.places(tile, Tile<T>::kPack);
  const int64_t footprint = places.back() + divided_up(lookups * tile, Tile<T>::kPack) * Tile<T>::kPack;
  REQUIRE(footprint <= INT32_MAX, "the rows are too wide");
  if (!plan.edges) {
    return;
  }
  const std::vector<Order> orders = orders_of<T>(plan, places, tile);
  job.count = orders.size();
  job.tile = tile;
  job.footprint = footprint;
  job.edges = plan.edges;

  const int64_t bytes = footprint * sizeof(T);
  const bool spills = bytes > kSharedBytes, is_plain = !spills && job.count <= kOrdersAtOnce;
  const int64_t blocks = std::min(divided_up(plan.edges, tile), spills ? divided_up(kSpilledBytes, bytes) : 1 << 24);
  const Scratch<T> spilled(context, device, spills ? blocks * footprint : 0);
  const Scratch<Order> all(context, device, is_plain ? 0 : job.count);
  job.spilled = spilled.data();
  job.all = all.data();
  for (int first = 0; first < job.count; first += kOrdersAtOnce) {
    const int count = std::min(kOrdersAtOnce, job.count - first);
    std::copy_n(&orders[first], count, job.first.orders);
    if (!is_plain) {
      launch(context, count, Upload{job.first, all.data() + first});
    }
  }
  if (context.has_failed()) {
    return;
  }
  (is_plain ? run_tiles<T, true>
            : run_tiles<T, false>)<<<blocks, kThreads, spills ? 0 : bytes, stream_of(context)>>>(job);
  check(context, cudaGetLastError());
}

}  // namespace

void interpret(const Call& call, const Pass& pass, Context& context) {
  const Plan plan(call, pass.results, kOnCuda);
  Job job = {};
  for (size_t place = 0, number = 0; place < pass.results.size(); ++place) {
    if (call.stores(pass.results[place])) {
      continue;
    }
    job.reductions[number] = plan.reductions[number];
    job.counts[number++] = pass.counts[place];
  }
  call.type == kDouble ? run_edges<double>(plan, job, context) : run_edges<float>(plan, job, context);
}

}  // namespace onnx_ops
