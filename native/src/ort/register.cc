// The library's entry points. The main one offers ONNX Runtime a kernel for each name in docs/reference/custom-ops.md.
#include <cstdio>

#include "cpu/vectors.h"
#include "ort/kernels.h"

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#define EXPORTED extern "C" __declspec(dllexport)
#else
#include <dlfcn.h>
#define EXPORTED extern "C" __attribute__((visibility("default")))
#endif

#define RETURN_IF_FAILED(call)    \
  if (OrtStatus* status = (call)) \
  return status

namespace onnx_ops {
namespace {

constexpr int kOldestForCuda = 30;  // the runtime's minor version
int runtime_minor = 0;

OrtStatus* read_program(const OrtKernelInfo* node, Kernel& kernel) {
  size_t size = 0;  // with a final zero
  RETURN_IF_FAILED(ort::KernelInfoGetAttribute_string(node, "program", nullptr, &size));
  const char* fault = "the text is too long";
  if (size <= kLongestText) {
    std::vector<char> text(size);
    RETURN_IF_FAILED(ort::KernelInfoGetAttribute_string(node, "program", text.data(), &size));
    fault = kernel.program.read(text.data(), size - 1, kernel.format);
  }
  if (!fault) {
    return nullptr;
  }
  char message[200];
  snprintf(message, sizeof message, "the program of %s is malformed at step %d: %s", kernel.name,
           int(kernel.program.steps.size()), fault);
  return ort::CreateStatus(ort::kInvalidArgument, message);
}

// A kernel, as the runtime asks about it.
struct Offer : ort::CustomOp {
  explicit Offer(const Kernel& kernel) : ort::CustomOp{}, kernel(kernel) {
    version = ort::kApiVersion;
    GetName = [](Self op) -> const char* { return of(op).name; };
    GetExecutionProviderType = [](Self op) { return of(op).device->provider; };
    GetInputTypeCount = [](Self op) { return of(op).inputs.size(); };
    GetInputType = [](Self op, size_t position) { return of(op).inputs[position]; };
    GetInputMemoryType = [](Self op, size_t position) {
      return of(op).takes_shape && !position ? ort::kHostMemory : ort::kDefaultMemory;
    };
    GetOutputTypeCount = [](Self) { return size_t(1); };
    GetOutputType = [](Self op, size_t) { return of(op).output; };
    GetInputCharacteristic = [](Self op, size_t position) {
      return of(op).has_program() && position ? ort::kVariadic : ort::kRequired;
    };
    GetOutputCharacteristic = [](Self op, size_t) { return of(op).has_program() ? ort::kVariadic : ort::kRequired; };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = GetVariadicOutputHomogeneity = [](Self) { return 1; };
    GetVariadicInputHomogeneity = [](Self) { return 0; };
    GetStartVersion = GetEndVersion = [](Self) { return 1; };
    CreateKernelV2 = create;
    KernelComputeV2 = compute;
    KernelDestroy = [](void* state) { delete static_cast<Kernel*>(state); };
  }

  static const Kernel& of(Self op) { return static_cast<const Offer*>(op)->kernel; }

  static OrtStatus* create(Self op, const ort::Api*, const OrtKernelInfo* node, void** state) {
    if (!strcmp(of(op).device->provider, kCuda) && runtime_minor < kOldestForCuda) {
      return ort::CreateStatus(ort::kFail, "the CUDA kernels of onnx_ops need onnxruntime-gpu 1.30 or later");
    }
    Kernel made = of(op);
    if (made.has_program()) {
      RETURN_IF_FAILED(read_program(node, made));
      if (made.device->prepare) {
        made.device->prepare(made.program, made.output, node);
      }
    }
    *state = new Kernel(std::move(made));
    return nullptr;
  }

  static OrtStatus* compute(void* state, OrtKernelContext* handle) {
    const Kernel& kernel = *static_cast<const Kernel*>(state);
    Context context(handle);
    kernel.compute(kernel, context);
    return context.failure();
  }

  Kernel kernel;
};

// The runtime unloads a library with the options that registered it, and we would make the domain anew each time.
void stay_loaded() {
#ifdef _WIN32
  HMODULE self;
  GetModuleHandleExA(GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, kCuda, &self);
#else
  Dl_info self;
  if (dladdr(kCuda, &self)) {
    dlopen(self.dli_fname, RTLD_NOW | RTLD_NODELETE);
  }
#endif
}

// Sessions point into the domain for as long as the process lives, so it is never freed.
OrtStatus* get_domain(OrtCustomOpDomain** domain) {
  static std::atomic<OrtCustomOpDomain*> made = nullptr;
  if ((*domain = made)) {
    return nullptr;
  }
  stay_loaded();
  RETURN_IF_FAILED(ort::CreateCustomOpDomain("onnx_ops", domain));
  for (const Kernel& kernel : all_kernels()) {
    RETURN_IF_FAILED(ort::CustomOpDomain_Add(*domain, new Offer(kernel)));
  }
  made = *domain;
  return nullptr;
}

// The runtime prefers a CPU kernel to a function's body on the GPU, and does not tell us the session's providers.
OrtStatus* may_pull_from_gpu(const OrtSessionOptions* options, bool* answer) {
  int is_for_cpu, count;
  char** providers;
  *answer = false;
  RETURN_IF_FAILED(ort::HasSessionConfigEntry(options, "onnx_ops.cpu_session", &is_for_cpu));
  if (kHasCuda || is_for_cpu) {
    return nullptr;
  }
  RETURN_IF_FAILED(ort::GetAvailableProviders(&providers, &count));
  for (int at = 0; at < count; ++at) {
    *answer |= !strcmp(providers[at], kCuda);
  }
  return ort::ReleaseAvailableProviders(providers, count);
}

OrtStatus* register_once(OrtSessionOptions* options) {
  constexpr const char* kMark = "onnx_ops.registered";  // a session refuses a domain that was added twice
  int is_registered;
  bool would_harm;
  OrtCustomOpDomain* domain;
  RETURN_IF_FAILED(ort::HasSessionConfigEntry(options, kMark, &is_registered));
  RETURN_IF_FAILED(may_pull_from_gpu(options, &would_harm));
  if (is_registered || would_harm) {
    return nullptr;
  }
  RETURN_IF_FAILED(get_domain(&domain));
  RETURN_IF_FAILED(ort::AddCustomOpDomain(options, domain));
  return ort::AddSessionConfigEntry(options, kMark, "1");
}

}  // namespace

EXPORTED OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const ort::ApiBase* base) {
  const char* const version = base->GetVersionString();
  sscanf(version, "%*d.%d", &runtime_minor);
  if (const ort::Api* recent = base->GetApi(ort::kApiVersion)) {
    ort::api = recent;
    return register_once(options);
  }
  char message[200];
  snprintf(message, sizeof message, "the kernels of onnx_ops need ONNX Runtime 1.23 or later, not %s", version);
  ort::api = base->GetApi(1);
  return ort::CreateStatus(ort::kFail, message);
}

// The vector instructions that the CPU's kernels use in this process.
EXPORTED const char* OnnxOpsVectors() { return kVectorNames[static_cast<int>(kWidestVectors)]; }

#ifdef ONNX_OPS_CUDA
// That this exists is how Python tells a build with CUDA.
EXPORTED void OnnxOpsHasCuda() {}

// How many kernels this process has compiled for programs.
EXPORTED int OnnxOpsCompiledKernels() { return compiled_kernels(); }
#endif

}  // namespace onnx_ops
