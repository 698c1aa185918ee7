// The library's one entry point, which offers ONNX Runtime a kernel for each name in docs/kernels.md.
#include <algorithm>
#include <deque>
#include <functional>

#include "join.h"
#include "order.h"
#include "reduce.h"
#include "repeat.h"

namespace onnx_ops {
namespace {

// The oldest that has all we call, so that one build serves runtimes older than its headers.
constexpr uint32_t kApiVersion = 18;
constexpr const char* kCuda = "CUDAExecutionProvider";

using Compute = std::function<void(Ort::KernelContext)>;

struct Kernel : OrtCustomOp {
  Kernel(std::string name, const char* provider, std::vector<Type> inputs, Type output, bool takes_shape,
         Compute compute)
      : OrtCustomOp{},
        name(std::move(name)),
        provider(provider),
        inputs(std::move(inputs)),
        output(output),
        takes_shape(takes_shape),
        compute(std::move(compute)) {
    version = kApiVersion;
    GetName = [](auto* op) { return of(op).name.c_str(); };
    GetExecutionProviderType = [](auto* op) { return of(op).provider; };
    GetInputTypeCount = [](auto* op) { return of(op).inputs.size(); };
    GetInputType = [](auto* op, size_t position) { return of(op).inputs[position]; };
    GetInputMemoryType = [](auto* op, size_t position) {
      return of(op).takes_shape && !position ? OrtMemTypeCPUInput : OrtMemTypeDefault;
    };
    GetOutputTypeCount = [](auto*) { return size_t(1); };
    GetOutputType = [](auto* op, size_t) { return of(op).output; };
    GetInputCharacteristic = GetOutputCharacteristic = [](auto*, size_t) { return INPUT_OUTPUT_REQUIRED; };
    GetStartVersion = GetEndVersion = [](auto*) { return 1; };
    CreateKernelV2 = [](auto* op, auto*, auto*, void** kernel) -> OrtStatusPtr {
      *kernel = const_cast<Kernel*>(&of(op));  // a kernel keeps no state
      return nullptr;
    };
    KernelDestroy = [](void*) {};
    KernelComputeV2 = [](void* kernel, OrtKernelContext* context) -> OrtStatusPtr {
      try {
        static_cast<const Kernel*>(kernel)->compute(Ort::KernelContext(context));
        return nullptr;
      } catch (const std::exception& error) {
        return Ort::GetApi().CreateStatus(ORT_INVALID_ARGUMENT, error.what());
      }
    };
  }

  static const Kernel& of(const OrtCustomOp* op) { return *static_cast<const Kernel*>(op); }

  std::string name;
  const char* provider;
  std::vector<Type> inputs;
  Type output;
  bool takes_shape;
  Compute compute;
};

struct Device {
  const char* provider;
  decltype(&reduce_on_cpu) reduce;
  decltype(&sort_on_cpu) sort, search;
  decltype(&repeat_on_cpu) repeat;
  decltype(&join_on_cpu) join;
};

const Device kDevices[] = {
    {"CPUExecutionProvider", reduce_on_cpu, sort_on_cpu, search_on_cpu, repeat_on_cpu, join_on_cpu},
#ifdef ONNX_OPS_CUDA
    {kCuda, reduce_on_cuda, sort_on_cuda, search_on_cuda, repeat_on_cuda, join_on_cuda},
#endif
};

template <class T>
using Named = std::vector<std::pair<std::string, T>>;

void add_reduction(std::deque<Kernel>& kernels, const Device& device, const std::string& stem, Traits traits) {
  const bool takes_shape = traits.start == Start::kZeros || traits.has_groups();
  for (int variant = 0; variant < 8; ++variant) {
    traits.is_gathered = variant & 1, traits.is_scaled = variant & 2, traits.type = variant & 4 ? kDouble : kFloat;
    std::string name = stem + (traits.type == kDouble ? "_double" : "_float");
    std::vector<Type> inputs = {takes_shape ? kInt64 : traits.type, kAny, kAny};
    if (traits.is_gathered) name += "_gathered", inputs.push_back(kAny);
    if (traits.is_scaled) name += "_scaled", inputs.push_back(traits.type);
    kernels.emplace_back(name, device.provider, inputs, traits.type, takes_shape,
                         [=](Ort::KernelContext context) { device.reduce(Problem(context, traits), context); });
  }
}

void add_reductions(std::deque<Kernel>& kernels, const Device& device) {
  const Named<Operator> reductions = {
      {"sum", Operator::kSum}, {"mean", Operator::kSum}, {"amax", Operator::kMax}, {"amin", Operator::kMin}};
  const Named<Start> starts = {{"zeros", Start::kZeros}, {"onto", Start::kOnto}, {"over", Start::kOver}};
  for (const auto& [name, op] : reductions) {
    Traits traits = {op, Start::kIdentity, kAny, name == "mean", false, false};
    if (!traits.is_mean) add_reduction(kernels, device, "ReduceGroups_" + name, traits);
    for (const auto& [start_name, start] : starts) {
      traits.start = start;
      add_reduction(kernels, device, "ReduceRows_" + name + "_" + start_name, traits);
    }
  }
}

void add_others(std::deque<Kernel>& kernels, const Device& device) {
  for (const auto& [name, type] :
       Named<Type>{{"float", kFloat}, {"double", kDouble}, {"int32", kInt32}, {"int64", kInt64}}) {
    kernels.emplace_back("RepeatRows_" + name, device.provider, std::vector{kInt64, kInt64, type}, type, true,
                         [=](Ort::KernelContext context) { device.repeat(Repeats(context), context); });
    for (bool flag : {false, true}) {
      kernels.emplace_back((flag ? "Join_last_" : "Join_first_") + name, device.provider, std::vector{type, type}, type,
                           false, [=](Ort::KernelContext context) { device.join(Parts(context, flag), context); });
      kernels.emplace_back((flag ? "Sort_descending_" : "Sort_ascending_") + name, device.provider, std::vector{type},
                           kInt64, false,
                           [=](Ort::KernelContext context) { device.sort(Lines(context, false), flag, context); });
      kernels.emplace_back((flag ? "Search_right_" : "Search_left_") + name, device.provider, std::vector{type, type},
                           kInt64, false,
                           [=](Ort::KernelContext context) { device.search(Lines(context, true), flag, context); });
    }
  }
}

// Sessions point into this for as long as the process lives, so it is never freed.
OrtCustomOpDomain* make_domain(const OrtApi* api) {
  Ort::InitApi(api);
  auto& kernels = *new std::deque<Kernel>;
  for (const Device& device : kDevices) add_reductions(kernels, device), add_others(kernels, device);
  Ort::CustomOpDomain domain("onnx_ops");
  for (const Kernel& kernel : kernels) domain.Add(&kernel);
  return domain.release();
}

// The runtime prefers a CPU kernel to a function's body on the GPU, and does not tell us the session's providers.
bool may_pull_from_gpu(Ort::UnownedSessionOptions options) {
  if (std::size(kDevices) > 1 || options.HasConfigEntry("onnx_ops.cpu_session")) return false;
  const auto providers = Ort::GetAvailableProviders();
  return std::find(providers.begin(), providers.end(), kCuda) != providers.end();
}

}  // namespace
}  // namespace onnx_ops

extern "C" __attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                                               const OrtApiBase* base) {
  const OrtApi* api = base->GetApi(onnx_ops::kApiVersion);
  if (!api) return base->GetApi(1)->CreateStatus(ORT_FAIL, "the kernels of onnx_ops need ONNX Runtime 1.18 or later");
  try {
    static OrtCustomOpDomain* const domain = onnx_ops::make_domain(api);
    return onnx_ops::may_pull_from_gpu(Ort::UnownedSessionOptions(options)) ? nullptr
                                                                            : api->AddCustomOpDomain(options, domain);
  } catch (const std::exception& error) {
    return api->CreateStatus(ORT_FAIL, error.what());
  }
}
