// EdgeProgram on CUDA. A block of threads takes a tile of edges, whose registers stay in shared memory.
// A bad index reads zeros, and its term is left out.
#include <cuda_pipeline.h>

#include "plan.h"
#include "totals.cuh"

namespace onnx_ops {
namespace {

constexpr int kThreads = 128;
constexpr int64_t kRegisterBytes = 20 << 10, kSharedBytes = 48 << 10;
constexpr int64_t kEnoughBlocks = 1024;     // to fill a large device
constexpr int64_t kSpilledBytes = 1 << 26;  // for rows that are too wide for shared memory
constexpr int kOrdersAtOnce = 24;

// An instruction, with all that it refers to at hand.
struct Order {
  Instruction step;
  Lookup lookup;
  int filled, operands[3], masks[3];  // places in the registers
};

struct Orders {
  Order orders[kOrdersAtOnce];
};

struct Job {
  Orders first;
  const Order* all;  // if there are more
  int count, tile, footprint;
  int64_t edges;
  void* spilled;
  Reduction results[kMostResults];
  Count* counts[kMostResults];
};

// Orders reach the device as the arguments of launches, which a CUDA graph can capture.
struct Upload {
  Orders some;
  Order* all;

  __device__ void operator()(int64_t number) const { all[number] = some.orders[number]; }
};

template <class T>
struct Tile {
  static constexpr int kPack = 16 / sizeof(T);
  using Wide = Pack<T, kPack>;

  T* registers;
  int64_t first;
  unsigned edges;

  __device__ static bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }

  __device__ int64_t row_of(const Order& order, unsigned edge) const {
    return from_front(order.lookup[first + edge], order.lookup.length);
  }

  // `may_go_on` while the rows are on their way to shared memory.
  template <int pack>
  __device__ void load_packs(const Order& order, bool may_go_on) const {
    using Moved = Pack<T, pack>;
    const unsigned packs = order.step.width / pack;
    Moved* const filled = reinterpret_cast<Moved*>(registers + order.filled);
#pragma unroll 4
    for (unsigned at = threadIdx.x; at < edges * packs; at += kThreads) {
      const int64_t row = row_of(order, at / packs);
      const Moved* const source = static_cast<const Moved*>(order.step.data) + row * packs + at % packs;
      if (row >= 0 && may_go_on) {
        __pipeline_memcpy_async(filled + at, source, sizeof(Moved));
      } else {
        filled[at] = row < 0 ? Moved{} : *source;
      }
    }
  }

  __device__ void load(const Order& order, bool may_go_on) const {
    const unsigned width = order.step.width;
    if (order.step.type != kHalf && order.step.type != kBool) {
      const bool has_packs = width % kPack == 0 && is_aligned(order.step.data);
      return has_packs ? load_packs<kPack>(order, may_go_on) : load_packs<1>(order, may_go_on);
    }
#pragma unroll 4
    for (unsigned at = threadIdx.x; at < edges * width; at += kThreads) {
      const int64_t row = row_of(order, at / width);
      registers[order.filled + at] =
          row < 0 ? 0 : number_at<T>(order.step.data, order.step.type, row * width + at % width);
    }
  }

  __device__ void apply(const Order& order) const {
    with_formula(order.step.function, [&](auto formula) {
      using F = decltype(formula);
#pragma unroll 1
      for (unsigned at = threadIdx.x * kPack; at < edges * order.step.width; at += kThreads * kPack) {
        auto operand = [&](int place) {
          return *reinterpret_cast<const Wide*>(registers + order.operands[place] + (at & order.masks[place]));
        };
        Wide a = operand(0);
        const Wide b = F::kOperands > 1 ? operand(1) : a, c = F::kOperands > 2 ? operand(2) : a;
        for (int lane = 0; lane < kPack; ++lane) a.values[lane] = F::of(a.values[lane], b.values[lane], c.values[lane]);
        *reinterpret_cast<Wide*>(registers + order.filled + at) = a;
      }
    });
  }

  // Spreads, slices and joins.
  __device__ void move(const Order& order) const {
    const Instruction& step = order.step;
    const unsigned count = step.count, inner = step.inner, length = step.width / step.outer;
    const T *const front = registers + order.operands[0], *const back = registers + order.operands[1];
    for (unsigned at = threadIdx.x; at < edges * step.width; at += kThreads) {
      const unsigned line = at / length, column = at % length;
      registers[order.filled + at] = step.action == Action::kSpread
                                         ? front[inner == 1 ? line : line * inner + column % inner]
                                     : step.action == Action::kSlice ? front[line * count + inner + column]
                                     : column < count                ? front[line * count + column]
                                                                     : back[line * inner + column - count];
    }
  }

  // A team of neighbouring threads for each sum, with as many members as there are threads to spare.
  template <int pack>
  __device__ void sum_packs(const Order& order) const {
    using Read = Pack<T, pack>;
    const unsigned sums = edges * order.step.width, inner = order.step.inner, packs = order.step.count / pack;
    unsigned team = 1;
    while (inner == 1 && team < 32 && 2 * team <= packs && (team < 8 || 2 * team * sums <= kThreads)) team *= 2;
    const Read *const terms = reinterpret_cast<const Read*>(registers + order.operands[0]),
                      *const factors = reinterpret_cast<const Read*>(registers + order.operands[1]);
    const unsigned member = threadIdx.x & (team - 1), shift = __ffs(team) - 1;
    for (unsigned batch = 0; batch < sums; batch += kThreads >> shift) {
      const unsigned sum = batch + (threadIdx.x >> shift),
                     start = inner == 1 ? sum * packs : sum / inner * packs * inner + sum % inner;
      T total = 0;
      for (unsigned at = member; sum < sums && at < packs; at += team) {
        const Read term = terms[start + at * inner];
        if (order.step.operands[1] < 0) {
          for (int lane = 0; lane < pack; ++lane) total += term.values[lane];
        } else {
          const Read factor = factors[start + at];
          for (int lane = 0; lane < pack; ++lane) total += term.values[lane] * factor.values[lane];
        }
      }
      for (unsigned distance = team / 2; distance; distance /= 2) total += __shfl_xor_sync(~0u, total, distance);
      if (sum < sums && !member) registers[order.filled + sum] = total;
    }
  }

  __device__ void store(const Order& order, T* result) const {
    const unsigned size = edges * order.step.width;
    T* const lines = result + first * order.step.width;
    const T* const source = registers + order.operands[0];
    const unsigned in_packs = is_aligned(lines) ? size / kPack * kPack : 0;
    for (unsigned at = threadIdx.x * kPack; at < in_packs; at += kThreads * kPack) {
      *reinterpret_cast<Wide*>(lines + at) = *reinterpret_cast<const Wide*>(source + at);
    }
    for (unsigned at = in_packs + threadIdx.x; at < size; at += kThreads) lines[at] = source[at];
  }

  // A thread takes a few columns of a few neighbouring edges, and combines those that share a destination first.
  template <Operator op, int pack>
  __device__ void reduce_packs(const Order& order, const Reduction& result, Count* counts) const {
    using Term = Pack<T, pack>;
    const unsigned packs = order.step.width / pack, run = max(1u, edges * packs / kThreads);
    const Term* const terms = reinterpret_cast<const Term*>(registers + order.operands[0]);
    for (unsigned at = threadIdx.x; at < (edges + run - 1) / run * packs; at += kThreads) {
      const unsigned start = at / packs * run, column = at % packs, head = column * pack / order.step.inner;
      Term total;
      int64_t held = -1, count = 0;
      auto release = [&] {
        if (held < 0) return;
        hand_over<op>(static_cast<T*>(result.result) + (held * packs + column) * pack, total);
        if (!column) count_terms(result, counts, held, count);
      };
      for (unsigned edge = start; edge < min(start + run, edges); ++edge, ++count) {
        const int64_t destination = row_of(order, edge);
        if (destination != held) release(), held = destination, count = 0;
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
      const bool has_packs = order.step.inner % kPack == 0 && is_aligned(result.result);
      has_packs ? reduce_packs<op, kPack>(order, result, counts) : reduce_packs<op, 1>(order, result, counts);
    });
  }

  __device__ void execute(const Order& order, const Job& job, bool is_shared) const {
    switch (order.step.action) {
      case Action::kNumber:
        if (threadIdx.x < kPack)
          registers[order.filled + threadIdx.x] = number_at<T>(order.step.data, order.step.type, 0);
        return;
      case Action::kLoad:
        return load(order, is_shared);
      case Action::kApply:
        return apply(order);
      case Action::kSum:
        return order.step.inner == 1 && order.step.count % kPack == 0 ? sum_packs<kPack>(order) : sum_packs<1>(order);
      case Action::kStore:
        return store(order, static_cast<T*>(job.results[0].result));
      case Action::kReduce:
        return reduce(order, job.results[order.step.result], job.counts[order.step.result]);
      default:
        return move(order);
    }
  }
};

// A plain job has few orders, and registers in shared memory. Knowing so lets the compiler use quicker instructions.
template <class T, bool is_plain>
__global__ void __launch_bounds__(kThreads, 8) run_tiles(const __grid_constant__ Job job) {
  extern __shared__ __align__(16) char shared[];
  const bool is_shared = is_plain || !job.spilled;
  T* const registers =
      is_shared ? reinterpret_cast<T*>(shared) : static_cast<T*>(job.spilled) + int64_t(blockIdx.x) * job.footprint;
  for (int64_t first = int64_t(blockIdx.x) * job.tile; first < job.edges; first += int64_t(gridDim.x) * job.tile) {
    const Tile<T> tile = {registers, first, static_cast<unsigned>(min(int64_t(job.tile), job.edges - first))};
    for (int number = 0; number < job.count; ++number) {
      const Order& order = is_plain ? job.first.orders[number] : job.all[number];
      const bool loads = order.step.action == Action::kLoad || order.step.action == Action::kNumber;
      if (!loads) __pipeline_commit(), __pipeline_wait_prior(0), __syncthreads();
      tile.execute(order, job, is_shared);
      const Order& next = is_plain ? job.first.orders[(number + 1) % job.count] : job.all[(number + 1) % job.count];
      if (!loads && (next.step.action == Action::kLoad || next.step.action == Action::kNumber)) __syncthreads();
    }
  }
}

std::vector<Order> orders_of(const Plan& plan, const std::vector<int64_t>& places) {
  std::vector<Order> orders;
  for (const Instruction& step : plan.instructions) {
    if (!step.width && step.action != Action::kNumber) continue;
    Order order = {step, step.lookup < 0 ? Lookup{} : plan.lookups[step.lookup],
                   int(step.slot < 0 ? 0 : places[step.slot])};
    for (int place = 0; place < 3 && step.operands[place] >= 0; ++place) {
      const Instruction& operand = plan.instructions[step.operands[place]];
      order.operands[place] = places[operand.slot], order.masks[place] = operand.action == Action::kNumber ? 0 : -1;
    }
    orders.push_back(order);
  }
  return orders;
}

template <class T>
void run_edges(const Plan& plan, Job& job, Context& context) {
  const OrtMemoryInfo* const device = plan.results[0].device;
  const int64_t fitting = kRegisterBytes / sizeof(T) / plan.footprint();
  int64_t tile = 1;  // a power of two keeps all threads busy
  while (2 * tile <= fitting && 2 * tile * kEnoughBlocks <= std::max(plan.edges, 32 * kEnoughBlocks)) tile *= 2;
  const std::vector<int64_t> places = plan.places(tile, Tile<T>::kPack);
  REQUIRE(places.back() <= INT32_MAX, "the rows are too wide");
  const std::vector<Order> orders = orders_of(plan, places);
  if (!plan.edges || orders.empty()) return;
  job.count = orders.size(), job.tile = tile, job.footprint = places.back(), job.edges = plan.edges;

  const int64_t bytes = places.back() * sizeof(T);
  const bool spills = bytes > kSharedBytes, is_plain = !spills && job.count <= kOrdersAtOnce;
  const int64_t blocks = std::min(divided_up(plan.edges, tile), spills ? divided_up(kSpilledBytes, bytes) : 1 << 24);
  const Scratch<T> spilled(context, device, spills ? blocks * places.back() : 0);
  const Scratch<Order> all(context, device, is_plain ? 0 : job.count);
  job.spilled = spilled.data(), job.all = all.data();
  for (int first = 0; first < job.count; first += kOrdersAtOnce) {
    const int count = std::min(kOrdersAtOnce, job.count - first);
    std::copy_n(&orders[first], count, job.first.orders);
    if (!is_plain) launch(context, count, Upload{job.first, all.data() + first});
  }
  if (context.has_failed()) return;
  (is_plain ? run_tiles<T, true>
            : run_tiles<T, false>)<<<blocks, kThreads, spills ? 0 : bytes, stream_of(context)>>>(job);
  check(context, cudaGetLastError());
}

template <class T>
void run_pass(const Plan& plan, Context& context) {
  const bool reduces = plan.instructions.back().action == Action::kReduce;
  int64_t counted = 0;
  for (const Reduction& result : plan.results) counted += reduces && result.needs_counts() ? result.length : 0;
  const Scratch<Count> counts(context, plan.results[0].device, counted);
  if (context.has_failed()) return;
  Job job = {};
  for (size_t number = 0; number < plan.results.size(); ++number) {
    const Reduction& result = job.results[number] = plan.results[number];
    if (reduces && result.needs_counts()) job.counts[number] = counts.data() + (counted -= result.length);
    if (reduces) launch(context, result.length * result.width, Begin<T>{result, job.counts[number]});
  }
  run_edges<T>(plan, job, context);
  for (size_t number = 0; number < plan.results.size(); ++number) {
    const Reduction& result = job.results[number];
    if (job.counts[number]) launch(context, result.length * result.width, Finish<T>{result, job.counts[number]});
  }
}

}  // namespace

void run_on_cuda(const Call& call, Context& context) {
  for (const auto& results : passes(call, [&](int one, int other) { return call.edges(one) == call.edges(other); })) {
    const Plan plan(call, results, INT64_MAX);
    call.type == kDouble ? run_pass<double>(plan, context) : run_pass<float>(plan, context);
  }
}

}  // namespace onnx_ops
