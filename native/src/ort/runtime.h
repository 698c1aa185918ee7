// What the kernels need of ONNX Runtime: tensors, threads, memory and errors.
//
// Nothing throws, and only the C++ library's headers are used: building that library would take longer than all the
// rest.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>
#include <vector>

#include "ort/ort_api.h"

#ifdef __CUDACC__
#define ON_BOTH __host__ __device__ __forceinline__
#define ON_DEVICE __device__ __forceinline__  // whichever this file is compiled for
#else
#define ON_BOTH inline __attribute__((always_inline))
#define ON_DEVICE inline __attribute__((always_inline))
#endif

// Code that the kernels which are compiled at run time need too. It may use no header and no directive.
#define ALSO_AS_TEXT(name, ...) \
  __VA_ARGS__                   \
  constexpr char name[] = #__VA_ARGS__;

// Unless the condition holds, fails the run of `context` and leaves the function.
#define REQUIRE(condition, cause) \
  do {                            \
    if (!(condition)) {           \
      context.fail(cause);        \
      return;                     \
    }                             \
  } while (false)

namespace onnx_ops {

using Type = int;  // as ONNX numbers them
constexpr Type kAny = 0, kFloat = 1, kInt32 = 6, kInt64 = 7, kBool = 9, kHalf = 10, kDouble = 11;

// Of the types that are only moved, these have 8 bytes and the others 4.
inline bool has_wide_elements(Type type) { return type == kDouble || type == kInt64; }

// Calls `visit` with a zero of float, double, int32 or int64.
template <class Visit>
void with_type(Type type, Visit visit) {
  if (type == kFloat) {
    return visit(float());
  }
  if (type == kDouble) {
    return visit(double());
  }
  if (type == kInt32) {
    return visit(int32_t());
  }
  visit(int64_t());
}

ON_BOTH int64_t divided_up(int64_t count, int64_t step) { return (count + step - 1) / step; }

template <class To, class From>
ON_BOTH To bits_as(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &x, sizeof x);
  return result;
}

// One run of a node, and the first error that any of its threads met.
class Context {
 public:
  explicit Context(OrtKernelContext* handle) : handle(handle) {}

  // Takes over what a call to the runtime returned.
  bool succeeds(OrtStatus* status) {
    OrtStatus* none = nullptr;
    if (status && !failure_.compare_exchange_strong(none, status)) {
      ort::ReleaseStatus(status);
    }
    return !status;
  }

  void fail(const char* cause) { succeeds(ort::CreateStatus(ort::kInvalidArgument, cause)); }
  bool has_failed() const { return failure_ != nullptr; }
  OrtStatus* failure() const { return failure_; }

  OrtKernelContext* const handle;

 private:
  std::atomic<OrtStatus*> failure_ = nullptr;
};

// One that cannot be read fails the run, and has no axes.
struct Input {
  Input(Context& context, size_t position);

  const void* data = nullptr;
  Type type = kAny;
  const OrtMemoryInfo* device = nullptr;
  std::vector<int64_t> shape;
};

size_t input_count(Context& context);
size_t output_count(Context& context);

// An output of a node, which this allocates.
struct Output {
  Output(Context& context, const std::vector<int64_t>& shape, size_t position = 0);

  void* data = nullptr;
  const OrtMemoryInfo* device = nullptr;
};

// The elements in a row of this shape. It is negative if the shape has no axis, or is invalid.
int64_t row_width(const std::vector<int64_t>& shape);

// Runs `task(0)` to `task(count - 1)` on the session's threads, unless the run has failed.
template <class Task>
void in_parallel(Context& context, int64_t count, Task task) {
  if (!count || context.has_failed()) {
    return;
  }
  if (count == 1) {
    return task(0);
  }
  auto call = [](void* run, size_t number) { (*static_cast<Task*>(run))(static_cast<int64_t>(number)); };
  context.succeeds(ort::KernelContext_ParallelFor(context.handle, call, count, 0, &task));
}

// Uninitialised memory from the session's arena on one device. If there is not enough, the run fails.
class Memory {
 public:
  Memory(Context& context, const OrtMemoryInfo* device, size_t bytes);
  Memory(const Memory&) = delete;
  ~Memory();

 protected:
  void* data_ = nullptr;

 private:
  OrtAllocator* allocator_ = nullptr;
};

template <class T>
struct Scratch : Memory {
  Scratch(Context& context, const OrtMemoryInfo* device, int64_t count) : Memory(context, device, count * sizeof(T)) {}

  T* data() const { return static_cast<T*>(data_); }
};

}  // namespace onnx_ops
