// Deciding which programs are compiled, and keeping their kernels for as long as the process lives.
#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>

#include "cuda/jit/kernel.h"
#include "cuda/jit/nvrtc.h"
#include "cuda/jit/stages.h"
#include "cuda/launch.cuh"

namespace onnx_ops {
namespace {

constexpr double kLeastWork = 1 << 22;  // in elements. With less, a launch takes longer than the interpreter does.
constexpr int64_t kProductsPerElement = 8;
constexpr size_t kMostVariants = 16;      // of one program. Rows whose widths keep changing are then interpreted.
constexpr int64_t kReservedBytes = 1024;  // of shared memory, by the system for each block
constexpr int64_t kPlainSharedBytes = 48 << 10;

enum class Mode { kWhereItPays, kAlways, kNever };

Mode mode() {
  const char* const asked = getenv("ONNX_OPS_COMPILE");
  const std::string_view word = asked ? asked : "";
  return word == "always" ? Mode::kAlways : word == "never" ? Mode::kNever : Mode::kWhereItPays;
}

double work_of(const Call& call, const Pass& pass) {
  const std::vector<bool> is_live = live_steps(call, pass.results);
  double total = 0;
  for (size_t step = 0; step < call.steps.size(); ++step) {
    if (!is_live[step] || call.values[step].extent.count() == 1) {
      continue;
    }
    const bool multiplies = call.steps[step].verb == Verb::kMatMul;
    total += call.values[step].extent.width() *
             (1 + (multiplies ? call.operand(step, 1).extent.sizes[1] / kProductsPerElement : 0));
  }
  return total * call.edges(pass.results[0]);
}

bool pays(const Call& call, const Pass& pass) {
  const int64_t edges = call.edges(pass.results[0]);
  const bool is_wanted = mode() == Mode::kAlways || (mode() == Mode::kWhereItPays && work_of(call, pass) >= kLeastWork);
  return is_wanted && edges && edges <= INT32_MAX;
}

std::atomic<int> compilations = 0;

struct Entry {
  Compiled compiled;
  int64_t tile, shared_bytes;
};

Entry new_entry(const Call& call, const Pass& pass, int device) {
  int most_bytes = 0;
  cudaDeviceGetAttribute(&most_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  const Source source =
      generate(call, pass.results, std::max<int64_t>(most_bytes / kBlocksAtOnce - kReservedBytes, kPlainSharedBytes));
  if (source.text.empty()) {
    return {};
  }
  const Entry entry = {compile(source.text, kKernelName, device), source.tile, source.shared_bytes};
  compilations += entry.compiled.kernel != nullptr;
  if (entry.compiled.kernel && source.shared_bytes > kPlainSharedBytes) {
    cudaKernelSetAttributeForDevice(entry.compiled.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    source.shared_bytes, device);
  }
  return entry;
}

bool is_capturing_a_graph(cudaStream_t stream) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(stream, &capture);
  return capture != cudaStreamCaptureStatusNone;
}

// `may_compile` is asked only for a kernel that is not there yet.
template <class MayCompile>
const Entry* entry_for(const Call& call, const Pass& pass, MayCompile may_compile) {
  static std::mutex lock;
  static auto& programs = *new std::map<std::vector<int64_t>, std::map<std::vector<int64_t>, Entry>>;
  int device = 0;
  cudaGetDevice(&device);
  Signature signature = signature_of(call, pass.results);
  signature.program.push_back(device);
  const std::lock_guard<std::mutex> guard(lock);
  auto& variants = programs[signature.program];
  if (const auto found = variants.find(signature.sizes); found != variants.end()) {
    return &found->second;
  }
  if (!may_compile() || variants.size() == kMostVariants) {
    return nullptr;
  }
  return &(variants[signature.sizes] = new_entry(call, pass, device));
}

}  // namespace

int compiled_kernels() { return compilations; }

void compile_if_it_pays(const Call& call, const Pass& pass) {
  if (pays(call, pass)) {
    entry_for(call, pass, [] { return true; });
  }
}

bool run_compiled(const Call& call, const Pass& pass, Context& context) {
  if (!pays(call, pass) || context.has_failed()) {
    return false;
  }
  const cudaStream_t stream = stream_of(context);
  const Entry* const entry = entry_for(call, pass, [&] { return !is_capturing_a_graph(stream); });
  if (entry && mode() == Mode::kAlways && !entry->compiled.cause.empty()) {
    context.fail(entry->compiled.cause.c_str());
  }
  if (!entry || !entry->compiled.kernel) {
    return false;
  }
  const int64_t edges = call.edges(pass.results[0]);
  Arguments arguments = arguments_of(call, pass);
  void* parameters[] = {&arguments};
  check(context, cudaLaunchKernel(reinterpret_cast<const void*>(entry->compiled.kernel), divided_up(edges, entry->tile),
                                  kBlockThreads, parameters, entry->shared_bytes, stream));
  return true;
}

}  // namespace onnx_ops
