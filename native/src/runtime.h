// What the kernels need of ONNX Runtime: tensors, threads, memory and errors.
#pragma once

#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include <cstdint>
#include <cstring>
#include <exception>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#ifdef __CUDACC__
#define ON_BOTH __host__ __device__ __forceinline__
#else
#define ON_BOTH inline __attribute__((always_inline))
#endif

namespace onnx_ops {

using Type = ONNXTensorElementDataType;
constexpr Type kAny = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED, kHalf = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16,
               kFloat = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, kDouble = ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE,
               kInt32 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, kInt64 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;

// Of the types that are only moved, these have 8 bytes and the others 4.
inline bool has_wide_elements(Type type) { return type == kDouble || type == kInt64; }

inline void require(bool condition, const char* cause) {
  if (!condition) throw std::invalid_argument(cause);
}

ON_BOTH int64_t divided_up(int64_t count, int64_t step) { return (count + step - 1) / step; }

template <class To, class From>
ON_BOTH To bits_as(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &x, sizeof x);
  return result;
}

struct Input {
  Input(Ort::KernelContext context, size_t position) {
    Ort::ConstValue value = context.GetInput(position);
    require(static_cast<const OrtValue*>(value) && value.IsTensor(), "every input must be a tensor");
    auto info = value.GetTensorTypeAndShapeInfo();
    data = value.GetTensorRawData(), type = info.GetElementType(), shape = info.GetShape();
  }

  const void* data;
  Type type;
  std::vector<int64_t> shape;
};

inline int64_t row_width(const std::vector<int64_t>& shape) {
  require(!shape.empty(), "the rows and the result must have an axis");
  int64_t width = 1;
  for (size_t axis = 1; axis < shape.size(); ++axis) {
    require(shape[axis] >= 0 && !__builtin_mul_overflow(width, shape[axis], &width), "the shape is invalid");
  }
  return width;
}

// Runs `task(0)` to `task(count - 1)` on the session's threads. An exception must not cross into the runtime.
template <class Task>
void in_parallel(Ort::KernelContext context, int64_t count, Task task) {
  if (count <= 1) return count ? task(0) : void();
  std::exception_ptr failure;
  std::mutex lock;
  auto guarded = [&](size_t number) {
    try {
      task(static_cast<int64_t>(number));
    } catch (...) {
      std::lock_guard<std::mutex> held(lock);
      failure = std::current_exception();
    }
  };
  context.ParallelFor([](void* run, size_t number) { (*static_cast<decltype(guarded)*>(run))(number); }, count, 0,
                      &guarded);
  if (failure) std::rethrow_exception(failure);
}

// Uninitialised memory from the session's arena on one device.
template <class T>
class Scratch {
 public:
  Scratch(Ort::KernelContext context, const OrtMemoryInfo* device, int64_t count) {
    if (!count) return;
    Ort::ThrowOnError(Ort::GetApi().KernelContext_GetAllocator(context.GetOrtKernelContext(), device, &allocator_));
    if (Ort::ConstMemoryInfo(device).GetDeviceType() == OrtMemoryInfoDeviceType_CPU) {
      data_ = allocator_->Alloc(allocator_, count * sizeof(T));
    } else {  // tied to the stream, so that no other run is given it while our launches are pending
      Ort::ThrowOnError(Ort::GetApi().KernelContext_GetScratchBuffer(context.GetOrtKernelContext(), device,
                                                                     count * sizeof(T), &data_));
    }
    if (!data_) throw std::bad_alloc();
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    if (!allocator_) return;
    allocator_->Free(allocator_, data_);
    Ort::GetApi().ReleaseAllocator(allocator_);
  }

  T* data() const { return static_cast<T*>(data_); }

 private:
  OrtAllocator* allocator_ = nullptr;
  void* data_ = nullptr;
};

}  // namespace onnx_ops
