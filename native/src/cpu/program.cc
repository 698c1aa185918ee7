// EdgeProgram on the CPU: sharing its edges among the threads.
#include "cpu/machine.h"

namespace onnx_ops {
namespace {

constexpr int64_t kMostStoringTasks = 32;
// Results stay whole, with a copy for each task, if the work is this many times their size. They must fit in a cache.
constexpr int64_t kWorkForCopies = 64, kWholeBytes = 1 << 19;
// Larger ones stay whole too, if that spares computing this much once more for other destinations.
constexpr int64_t kWorkForLargeCopies = 256;
// So little work for an edge costs less than dealing it out, unless it scatters over a result far beyond the cache.
constexpr int64_t kLightWork = 9, kWholeBytesForLightWork = 1 << 22;

template <class T>
constexpr Plan::Habits kOnCpu = {kLanes<T>, kLanes<T>, true, false, kLanes<T>};

template <class T>
void store(const Plan& plan, Context& context) {
  const int64_t share = std::max(divided_up(4 * kSmallestTask, plan.work()), divided_up(plan.edges, kMostStoringTasks));
  in_parallel(context, divided_up(plan.edges, share), [&](int64_t task) {
    const int64_t first = task * share, last = std::min(first + share, plan.edges);
    Machine<T>(context, plan, last - first, nullptr).run(first, last);
  });
}

// For each lookup, in the records that are dealt out.
int64_t dealt_room(const Plan& plan) { return plan.edges + kEdgesPast; }

template <class T>
struct Reducer {
  static void accumulate(const void* self, const Task& task, const Totals<T>* totals) {
    const auto& [context, plan, dealt] = *static_cast<const Reducer*>(self);
    if (task.first == task.last) {
      return;
    }
    Machine<T> machine(context, plan, task.last - task.first, totals);
    dealt ? machine.run({dealt + task.first, dealt_room(plan)}, task.first, task.last)
          : machine.run(task.first, task.last);
  }

  Context& context;
  const Plan& plan;
  uint32_t* dealt;
};

struct Sizes {
  explicit Sizes(const Plan& plan) {
    for (const Reduction& result : plan.reductions) {
      length = std::max(length, result.length);
      width += result.width;
    }
  }
  int64_t length = 0, width = 0;
};

template <class T>
bool stays_whole(const Plan& plan, bool spares_a_pass) {
  const Sizes sizes(plan);
  const double elements = double(sizes.length) * sizes.width, work = double(plan.edges) * plan.work();
  if (spares_a_pass && elements * kWorkForLargeCopies <= work) {
    return true;
  }
  if (plan.work() <= kLightWork && sizes.length <= 4 * plan.edges && elements * sizeof(T) <= kWholeBytesForLightWork) {
    return true;
  }
  return work < 4 * kSmallestTask || (elements * sizeof(T) <= kWholeBytes && elements * kWorkForCopies <= work);
}

// The records of all edges, in the order of their blocks.
void deal(const Plan& plan, const Schedule& schedule, Indices destinations, uint32_t* dealt, Context& context) {
  const int64_t fields = plan.lookups.size(), room = dealt_room(plan);
  for (int64_t field = 0; field < fields; ++field) {
    std::fill_n(dealt + field * room + plan.edges, kEdgesPast, 0);
  }
  schedule.deal(context, destinations, plan.edges, [&](int64_t first, int64_t count, const int64_t* places) {
    uint32_t positions[Schedule::kMostDealt];
    for (int64_t field = 0; field < fields; ++field) {
      uint32_t* const column = dealt + field * room;
      write_positions(context, plan.lookups[field], first, count, positions);
      for (int64_t at = 0; at < count; ++at) {
        uint32_t* const entry = column + places[at];
        __builtin_prefetch(entry + kLineBytes / sizeof *entry, 1);
        *entry = positions[at];
      }
    }
  });
}

// Unless the results stay whole, they must share their destinations.
template <class T>
void reduce(const Plan& plan, bool whole, Context& context) {
  const Sizes sizes(plan);
  const auto reduces = [](const Instruction& step) { return step.action == Action::kReduce; };
  const Indices destinations =
      plan.lookups[std::find_if(plan.instructions.begin(), plan.instructions.end(), reduces)->lookup].indices;
  const int64_t fields = plan.lookups.size();
  Schedule schedule(sizes.length, sizes.width * sizeof(T), whole);
  const bool needs_dealing = schedule.count(context, destinations, plan.edges);
  const Scratch<uint32_t> dealt(context, plan.device, needs_dealing * dealt_room(plan) * fields);
  if (context.has_failed()) {
    return;
  }
  if (needs_dealing) {
    deal(plan, schedule, destinations, dealt.data(), context);
  }
  schedule.cut(plan.work(), sizes.width);
  const Reducer<T> reducer = {context, plan, dealt.data()};
  run_tasks<T>(context, schedule, plan.reductions, reducer.accumulate, &reducer);
}

bool share_destinations(const Call& call, int one, int other) {
  const Value &ours = call.operand(one, 1), &theirs = call.operand(other, 1);
  if (call.values[one].result.length != call.values[other].result.length) {
    return false;
  }
  const size_t bytes = call.edges(one) * (ours.type == kInt64 ? 8 : 4);
  return ours.type == theirs.type && (!bytes || ours.data == theirs.data || !memcmp(ours.data, theirs.data, bytes));
}

// For results that have equally many edges. A store goes with the first pass.
template <class T>
void run_as(const Call& call, const std::vector<int>& results, Context& context) {
  const Plan plan(call, results, kOnCpu<T>);
  if (plan.reductions.empty()) {
    return store<T>(plan, context);
  }
  std::vector<int> stores;
  std::vector<int> reductions;
  for (const int result : results) {
    (call.stores(result) ? stores : reductions).push_back(result);
  }
  auto sets = passes(reductions, [&](int one, int other) { return share_destinations(call, one, other); });
  const bool is_whole = stays_whole<T>(plan, sets.size() > 1);
  if (is_whole || sets.size() == 1) {
    return reduce<T>(plan, is_whole, context);
  }
  sets[0].insert(sets[0].end(), stores.begin(), stores.end());
  for (const std::vector<int>& set : sets) {
    const Plan part(call, set, kOnCpu<T>);
    reduce<T>(part, stays_whole<T>(part, false), context);
  }
}

// An index is checked as each edge uses it. A single one may serve no edge at all.
void check_single_indices(const Call& call, Context& context) {
  for (size_t step = 0; step < call.steps.size(); ++step) {
    const Verb verb = call.steps[step].verb;
    if ((verb != Verb::kGather && verb != Verb::kSample) || call.values[step].extent.count() != 1) {
      continue;
    }
    const Value& index = call.operand(step, 1);
    for (int64_t at = 0; at < index.extent.width(); ++at) {
      checked(context, "index", index.indices()[at], call.operand(step, 0).extent.count());
    }
  }
}

}  // namespace

void run_on_cpu(const Call& call, Context& context) {
  check_single_indices(call, context);
  for (const std::vector<int>& results : by_edges(call)) {
    call.type == kDouble ? run_as<double>(call, results, context) : run_as<float>(call, results, context);
  }
}

}  // namespace onnx_ops
