// This compiles only if native/src/ort/ort_api.h agrees with ONNX Runtime's own header. test_loading.py compiles it.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "../../native/src/ort/runtime.h"

namespace onnx_ops::ort {

// A type of the real header, as we spell it.
template <class T>
struct Spelled {
  static_assert(!std::is_enum_v<T> || sizeof(std::conditional_t<std::is_enum_v<T>, T, int>) == sizeof(int));
  using type = std::conditional_t<std::is_enum_v<T>, int, T>;
};
template <class T>
using Ours = typename Spelled<T>::type;

// clang-format off
template <> struct Spelled<OrtApi> { using type = Api; };
template <> struct Spelled<OrtCustomOp> { using type = CustomOp; };
template <class T> struct Spelled<T*> { using type = Ours<T>*; };
template <class T> struct Spelled<const T> { using type = const Ours<T>; };
template <class R, class... A> struct Spelled<R(A...)> { using type = Ours<R>(Ours<A>...); };
template <class R, class... A> struct Spelled<R(A...) noexcept> : Spelled<R(A...)> {};
// clang-format on

#define CHECK_CALL(position, name, ...)                            \
  static_assert(offsetof(OrtApi, name) == position * sizeof(Api)); \
  static_assert(std::is_same_v<Ours<decltype(OrtApi::name)>, std::add_pointer_t<__VA_ARGS__>>);
ONNX_OPS_FOR_EACH_CALL(CHECK_CALL)

#define CHECK_MEMBER(Struct, name)                                      \
  static_assert(offsetof(Ort##Struct, name) == offsetof(Struct, name)); \
  static_assert(std::is_same_v<Ours<decltype(Ort##Struct::name)>, decltype(Struct::name)>)
CHECK_MEMBER(ApiBase, GetApi);
CHECK_MEMBER(ApiBase, GetVersionString);
CHECK_MEMBER(CustomOp, version);
CHECK_MEMBER(CustomOp, GetName);
CHECK_MEMBER(CustomOp, GetExecutionProviderType);
CHECK_MEMBER(CustomOp, GetInputType);
CHECK_MEMBER(CustomOp, GetInputTypeCount);
CHECK_MEMBER(CustomOp, GetOutputType);
CHECK_MEMBER(CustomOp, GetOutputTypeCount);
CHECK_MEMBER(CustomOp, KernelDestroy);
CHECK_MEMBER(CustomOp, GetInputCharacteristic);
CHECK_MEMBER(CustomOp, GetOutputCharacteristic);
CHECK_MEMBER(CustomOp, GetInputMemoryType);
CHECK_MEMBER(CustomOp, GetVariadicInputMinArity);
CHECK_MEMBER(CustomOp, GetVariadicInputHomogeneity);
CHECK_MEMBER(CustomOp, GetVariadicOutputMinArity);
CHECK_MEMBER(CustomOp, GetVariadicOutputHomogeneity);
CHECK_MEMBER(CustomOp, CreateKernelV2);
CHECK_MEMBER(CustomOp, KernelComputeV2);
CHECK_MEMBER(CustomOp, GetStartVersion);
CHECK_MEMBER(CustomOp, GetEndVersion);
static_assert(sizeof(CustomOp) == offsetof(OrtCustomOp, ReleaseAliasMap) + sizeof(void*));

static_assert(kApiVersion <= ORT_API_VERSION);
static_assert(kFail == ORT_FAIL && kInvalidArgument == ORT_INVALID_ARGUMENT);
static_assert(kDefaultMemory == OrtMemTypeDefault && kHostMemory == OrtMemTypeCPUInput);
static_assert(kCpuDevice == OrtMemoryInfoDeviceType_CPU && kRequired == INPUT_OUTPUT_REQUIRED);
static_assert(kVariadic == INPUT_OUTPUT_VARIADIC && kBool == ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL);
static_assert(kAny == ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED && kHalf == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16);
static_assert(kFloat == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT && kDouble == ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE);
static_assert(kInt32 == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32 && kInt64 == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);

}  // namespace onnx_ops::ort
