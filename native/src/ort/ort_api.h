// The part of ONNX Runtime's C API that the kernels use, declared here so that building needs none of its headers.
// tests/native/declarations.cc holds every position, signature and number against the real ones.
#pragma once

#include <cstddef>
#include <cstdint>

struct OrtAllocator;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtMemoryInfo;
struct OrtSessionOptions;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtTypeInfo;
struct OrtValue;

namespace onnx_ops::ort {

// That of ONNX Runtime 1.23, the first to have all the calls below.
constexpr uint32_t kApiVersion = 23;

// The runtime's enumerations are passed as int.
constexpr int kFail = 1, kInvalidArgument = 2;
constexpr int kDefaultMemory = 0, kHostMemory = -2;
constexpr int kCpuDevice = 0;
constexpr int kRequired = 0, kVariadic = 2;

// The API is a table of functions, which only ever grows at its end.
using Api = void (*)();

struct ApiBase {
  const Api* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

// What the runtime asks of a kernel. It needs none of the `unused` entries.
struct CustomOp {
  using Self = const CustomOp*;

  uint32_t version;
  void* unused_create;
  const char* (*GetName)(Self);
  const char* (*GetExecutionProviderType)(Self);
  int (*GetInputType)(Self, size_t position);
  size_t (*GetInputTypeCount)(Self);
  int (*GetOutputType)(Self, size_t position);
  size_t (*GetOutputTypeCount)(Self);
  void* unused_compute;
  void (*KernelDestroy)(void* kernel);
  int (*GetInputCharacteristic)(Self, size_t position);
  int (*GetOutputCharacteristic)(Self, size_t position);
  int (*GetInputMemoryType)(Self, size_t position);
  int (*GetVariadicInputMinArity)(Self);
  int (*GetVariadicInputHomogeneity)(Self);
  int (*GetVariadicOutputMinArity)(Self);
  int (*GetVariadicOutputHomogeneity)(Self);
  OrtStatus* (*CreateKernelV2)(Self, const Api*, const OrtKernelInfo*, void** kernel);
  OrtStatus* (*KernelComputeV2)(void* kernel, OrtKernelContext*);
  void* unused_shape_inference;
  int (*GetStartVersion)(Self);
  int (*GetEndVersion)(Self);
  void* unused_for_aliases[4];
};

// Each call's position in the table, its name and its signature.
#define ONNX_OPS_FOR_EACH_CALL(CALL)                                                                                   \
  CALL(0, CreateStatus, OrtStatus*(int, const char*))                                                                  \
  CALL(26, CreateCustomOpDomain, OrtStatus*(const char*, OrtCustomOpDomain**))                                         \
  CALL(27, CustomOpDomain_Add, OrtStatus*(OrtCustomOpDomain*, const CustomOp*))                                        \
  CALL(28, AddCustomOpDomain, OrtStatus*(OrtSessionOptions*, OrtCustomOpDomain*))                                      \
  CALL(50, IsTensor, OrtStatus*(const OrtValue*, int*))                                                                \
  CALL(51, GetTensorMutableData, OrtStatus*(OrtValue*, void**))                                                        \
  CALL(55, CastTypeInfoToTensorInfo, OrtStatus*(const OrtTypeInfo*, const OrtTensorTypeAndShapeInfo**))                \
  CALL(60, GetTensorElementType, OrtStatus*(const OrtTensorTypeAndShapeInfo*, int*))                                   \
  CALL(61, GetDimensionsCount, OrtStatus*(const OrtTensorTypeAndShapeInfo*, size_t*))                                  \
  CALL(62, GetDimensions, OrtStatus*(const OrtTensorTypeAndShapeInfo*, int64_t*, size_t))                              \
  CALL(65, GetTensorTypeAndShape, OrtStatus*(const OrtValue*, OrtTensorTypeAndShapeInfo**))                            \
  CALL(75, AllocatorAlloc, OrtStatus*(OrtAllocator*, size_t, void**))                                                  \
  CALL(76, AllocatorFree, OrtStatus*(OrtAllocator*, void*))                                                            \
  CALL(87, KernelInfoGetAttribute_string, OrtStatus*(const OrtKernelInfo*, const char*, char*, size_t*))               \
  CALL(88, KernelContext_GetInputCount, OrtStatus*(const OrtKernelContext*, size_t*))                                  \
  CALL(89, KernelContext_GetOutputCount, OrtStatus*(const OrtKernelContext*, size_t*))                                 \
  CALL(90, KernelContext_GetInput, OrtStatus*(const OrtKernelContext*, size_t, const OrtValue**))                      \
  CALL(91, KernelContext_GetOutput, OrtStatus*(OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**))         \
  CALL(93, ReleaseStatus, void(OrtStatus*))                                                                            \
  CALL(98, ReleaseTypeInfo, void(OrtTypeInfo*))                                                                        \
  CALL(99, ReleaseTensorTypeAndShapeInfo, void(OrtTensorTypeAndShapeInfo*))                                            \
  CALL(125, GetAvailableProviders, OrtStatus*(char***, int*))                                                          \
  CALL(126, ReleaseAvailableProviders, OrtStatus*(char**, int))                                                        \
  CALL(130, AddSessionConfigEntry, OrtStatus*(OrtSessionOptions*, const char*, const char*))                           \
  CALL(132, ReleaseAllocator, void(OrtAllocator*))                                                                     \
  CALL(193, KernelContext_GetGPUComputeStream, OrtStatus*(const OrtKernelContext*, void**))                            \
  CALL(194, GetTensorMemoryInfo, OrtStatus*(const OrtValue*, const OrtMemoryInfo**))                                   \
  CALL(225, MemoryInfoGetDeviceType, void(const OrtMemoryInfo*, int*))                                                 \
  CALL(230, KernelInfo_GetInputCount, OrtStatus*(const OrtKernelInfo*, size_t*))                                       \
  CALL(231, KernelInfo_GetOutputCount, OrtStatus*(const OrtKernelInfo*, size_t*))                                      \
  CALL(234, KernelInfo_GetInputTypeInfo, OrtStatus*(const OrtKernelInfo*, size_t, OrtTypeInfo**))                      \
  CALL(235, KernelInfo_GetOutputTypeInfo, OrtStatus*(const OrtKernelInfo*, size_t, OrtTypeInfo**))                     \
  CALL(237, HasSessionConfigEntry, OrtStatus*(const OrtSessionOptions*, const char*, int*))                            \
  CALL(253, KernelContext_GetAllocator, OrtStatus*(const OrtKernelContext*, const OrtMemoryInfo*, OrtAllocator**))     \
  CALL(274, KernelContext_ParallelFor,                                                                                 \
       OrtStatus*(const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, void*))                            \
  CALL(277, KernelContext_GetScratchBuffer, OrtStatus*(const OrtKernelContext*, const OrtMemoryInfo*, size_t, void**)) \
  CALL(378, GetTensorData, OrtStatus*(const OrtValue*, const void**))

inline const Api* api = nullptr;  // set when the library is registered

template <int position, class Signature>
struct Call;

template <int position, class Result, class... Arguments>
struct Call<position, Result(Arguments...)> {
  Result operator()(Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Arguments...)>(api[position])(arguments...);
  }
};

#define ONNX_OPS_DECLARE(position, name, ...) constexpr Call<position, __VA_ARGS__> name;
ONNX_OPS_FOR_EACH_CALL(ONNX_OPS_DECLARE)
#undef ONNX_OPS_DECLARE

}  // namespace onnx_ops::ort
