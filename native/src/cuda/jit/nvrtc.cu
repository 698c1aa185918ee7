#include <dlfcn.h>
#include <link.h>

#include "cuda/jit/nvrtc.h"
#include "cuda/jit/writer.h"

namespace onnx_ops {
namespace {

// Wheels keep it beside cuBLAS, which ONNX Runtime has loaded, in a folder that the system does not search.
void* open_nvrtc() {
  const int major = CUDART_VERSION / 1000;
  const std::string name = filled_in("libnvrtc.so.$", major);
  if (void* const found = dlopen(name.c_str(), RTLD_NOW)) {
    return found;
  }
  void* const cublas = dlopen(filled_in("libcublas.so.$", major).c_str(), RTLD_NOW | RTLD_NOLOAD);
  char folder[4096];
  if (!cublas || dlinfo(cublas, RTLD_DI_ORIGIN, folder)) {
    return nullptr;
  }
  // NVRTC loads this one by its name alone.
  dlopen(filled_in("$/libnvrtc-builtins.so.$.$", folder, major, CUDART_VERSION % 1000 / 10).c_str(), RTLD_NOW);
  return dlopen(filled_in("$/$", folder, name).c_str(), RTLD_NOW);
}

// Each of its functions returns 0 if it succeeds.
template <class... Parameters>
bool call(void* library, const char* name, Parameters... arguments) {
  const auto function = reinterpret_cast<int (*)(Parameters...)>(dlsym(library, name));
  return function && !function(arguments...);
}

std::string output_of(void* library, void* program, const std::string& getter) {
  size_t size = 0;
  call(library, (getter + "Size").c_str(), program, &size);
  std::string output(size, '\0');
  call(library, getter.c_str(), program, output.data());
  return output;
}

}  // namespace

Compiled compile(const std::string& source, const char* name, int device) {
  static void* const library = open_nvrtc();
  void* program = nullptr;
  if (!library || !call(library, "nvrtcCreateProgram", &program, source.c_str(), name, 0, nullptr, nullptr)) {
    return {nullptr, "NVRTC was not found"};
  }
  int major = 0;
  int minor = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  const std::string architecture = filled_in("-arch=sm_$$", major, minor);
  const char* const options[] = {architecture.c_str(), "-std=c++17", "-fmad=false", "-default-device", "-w"};
  const bool is_compiled = call(library, "nvrtcCompileProgram", program, int(std::size(options)), options + 0);
  const std::string output = output_of(library, program, is_compiled ? "nvrtcGetCUBIN" : "nvrtcGetProgramLog");
  call(library, "nvrtcDestroyProgram", &program);
  if (!is_compiled) {
    return {nullptr, output};
  }

  cudaLibrary_t loaded;
  cudaKernel_t kernel;
  const bool is_loaded = !cudaLibraryLoadData(&loaded, output.data(), nullptr, nullptr, 0, nullptr, nullptr, 0) &&
                         !cudaLibraryGetKernel(&kernel, loaded, name);
  return is_loaded ? Compiled{kernel, ""} : Compiled{nullptr, cudaGetErrorString(cudaGetLastError())};
}

}  // namespace onnx_ops
