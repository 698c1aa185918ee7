// onnx_ops/formats/families.py holds the same names, and a test runs every one of those here.
#include "ort/kernels.h"

#include <cstdio>

namespace onnx_ops {
namespace {

constexpr Device kDevices[] = {
    {"CPUExecutionProvider", reduce_rows_on_cpu, reduce_groups_on_cpu, sort_on_cpu, search_on_cpu, repeat_on_cpu,
     join_on_cpu, scan_on_cpu, within_on_cpu, search_points_on_cpu, run_on_cpu},
#ifdef ONNX_OPS_CUDA
    {kCuda, reduce_rows_on_cuda, reduce_groups_on_cuda, sort_on_cuda, search_on_cuda, repeat_on_cuda, join_on_cuda,
     scan_on_cuda, within_on_cuda, search_points_on_cuda, run_on_cuda, compile_ahead},
#endif
};

template <class T>
struct Word {
  const char* text;
  T meaning;
};

constexpr Word<Type> kTypes[] = {{"float", kFloat}, {"double", kDouble}, {"int32", kInt32}, {"int64", kInt64}};

// Reading the inputs has checked them, and may have failed the run.
template <class Read>
void run(void (*work)(const Read&, Context&), const Read& read, Context& context) {
  if (!context.has_failed()) {
    work(read, context);
  }
}

void reduce(const Kernel& k, Context& context) {
  run(k.traits.manner.has_groups() ? k.device->reduce_groups : k.device->reduce_rows, Problem(context, k.traits),
      context);
}
void sort(const Kernel& k, Context& context) { run(k.device->sort, Lines(context, false, k.is_second_way), context); }
void search(const Kernel& k, Context& context) {
  run(k.device->search, Lines(context, true, k.is_second_way), context);
}
void repeat(const Kernel& k, Context& context) { run(k.device->repeat, Repeats(context), context); }
void join(const Kernel& k, Context& context) { run(k.device->join, Parts(context, k.is_second_way), context); }
void scan(const Kernel& k, Context& context) { run(k.device->scan, Scan(context), context); }
void within(const Kernel& k, Context& context) { run(k.device->within, Within(context, k.is_second_way), context); }
template <Query query>
void search_points(const Kernel& k, Context& context) {
  run(k.device->search_points, PointSearch(context, query), context);
}
void run_program(const Kernel& k, Context& context) { run(k.device->run, Call(context, k.program, k.output), context); }

Kernel reduction(const Device& device, const char* operation, const char* start, const Traits& traits) {
  const bool takes_shape = traits.manner.start == Start::kZeros || traits.manner.has_groups();
  Kernel kernel = {"",     &device, {takes_shape ? kInt64 : traits.type, kAny, kAny}, traits.type, takes_shape, reduce,
                   traits, false};
  if (traits.is_gathered) {
    kernel.inputs.push_back(kAny);
  }
  if (traits.is_scaled) {
    kernel.inputs.push_back(traits.type);
  }
  snprintf(kernel.name, sizeof kernel.name, "Reduce%s_%s%s_%s%s%s", traits.manner.has_groups() ? "Groups" : "Rows",
           operation, start, traits.type == kDouble ? "double" : "float", traits.is_gathered ? "_gathered" : "",
           traits.is_scaled ? "_scaled" : "");
  return kernel;
}

void add_reductions(std::vector<Kernel>& kernels, const Device& device) {
  for (const NamedManner& named : manners()) {
    for (int variant = 0; variant < 8; ++variant) {
      const Traits traits = {named.manner, variant & 4 ? kDouble : kFloat, bool(variant & 1), bool(variant & 2)};
      kernels.push_back(reduction(device, named.reduction, named.start, traits));
    }
  }
}

void add_programs(std::vector<Kernel>& kernels, const Device& device, Word<Type> word) {
  for (int format = kOldestFormat; format <= kNewestFormat; ++format) {
    char version[8] = "";
    if (format > kOldestFormat) {
      snprintf(version, sizeof version, "V%d", format);
    }
    for (int number = 0; number < kProgramNames; ++number) {
      kernels.push_back({"", &device, {kInt64, kAny}, word.meaning, true, run_program, {}, false, format});
      snprintf(kernels.back().name, sizeof Kernel::name, "EdgeProgram%s_%s_%d", version, word.text, number);
    }
  }
}

void add_others(std::vector<Kernel>& kernels, const Device& device, Word<Type> word) {
  auto add = [&](const char* stem, Kernel kernel) {
    snprintf(kernel.name, sizeof kernel.name, "%s_%s", stem, word.text);
    kernels.push_back(kernel);
  };
  const Type type = word.meaning;
  add("RepeatRows", {"", &device, {kInt64, kInt64, type}, type, true, repeat, {}, false});
  add("CumSum", {"", &device, {type}, type, false, scan, {}, false});
  if (type == kFloat || type == kDouble) {
    auto add_search = [&](const char* stem, std::vector<Type> inputs, decltype(Kernel::compute) compute) {
      add(stem, {"", &device, inputs, kInt64, true, compute, {}, false});
    };
    add_search("Nearest", {kInt64, type, kInt64, type, kInt64}, search_points<Query::kNearest>);
    add_search("Radius", {kInt64, type, kInt64, type, kInt64, type}, search_points<Query::kRadius>);
    add_search("Farthest", {kInt64, type, kInt64, kInt64}, search_points<Query::kFarthest>);
  }
  for (bool second : {false, true}) {
    add(second ? "Join_last" : "Join_first", {"", &device, {type, type}, type, false, join, {}, second});
    add(second ? "Sort_descending" : "Sort_ascending", {"", &device, {type}, kInt64, false, sort, {}, second});
    add(second ? "Search_right" : "Search_left", {"", &device, {type, type}, kInt64, false, search, {}, second});
    if (type == kInt32 || type == kInt64) {
      add(second ? "Within_ascending" : "Within", {"", &device, {kInt64, type}, kBool, true, within, {}, second});
    }
  }
}

}  // namespace

std::vector<Kernel> all_kernels() {
  std::vector<Kernel> kernels;
  for (const Device& device : kDevices) {
    add_reductions(kernels, device);
    for (const Word<Type>& type : {kTypes[0], kTypes[1]}) {
      add_programs(kernels, device, type);
    }
    for (const Word<Type>& type : kTypes) {
      add_others(kernels, device, type);
    }
  }
  return kernels;
}

}  // namespace onnx_ops
