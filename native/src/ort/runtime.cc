#include "ort/runtime.h"

namespace onnx_ops {

Input::Input(Context& context, size_t position) {
  const OrtValue* value = nullptr;
  int is_tensor = 0;
  REQUIRE(position < input_count(context), "there are too few inputs");
  context.succeeds(ort::KernelContext_GetInput(context.handle, position, &value));
  if (value) {
    context.succeeds(ort::IsTensor(value, &is_tensor));
  }
  REQUIRE(is_tensor, "every input must be a tensor");

  OrtTensorTypeAndShapeInfo* info;
  if (!context.succeeds(ort::GetTensorTypeAndShape(value, &info))) {
    return;
  }
  size_t rank = 0;
  context.succeeds(ort::GetTensorData(value, &data));
  context.succeeds(ort::GetTensorMemoryInfo(value, &device));
  context.succeeds(ort::GetTensorElementType(info, &type));
  context.succeeds(ort::GetDimensionsCount(info, &rank));
  shape.resize(rank);
  context.succeeds(ort::GetDimensions(info, shape.data(), rank));
  ort::ReleaseTensorTypeAndShapeInfo(info);
}

size_t input_count(Context& context) {
  size_t count = 0;
  context.succeeds(ort::KernelContext_GetInputCount(context.handle, &count));
  return count;
}

size_t output_count(Context& context) {
  size_t count = 0;
  context.succeeds(ort::KernelContext_GetOutputCount(context.handle, &count));
  return count;
}

Output::Output(Context& context, const std::vector<int64_t>& shape, size_t position) {
  OrtValue* value;
  if (!context.succeeds(ort::KernelContext_GetOutput(context.handle, position, shape.data(), shape.size(), &value))) {
    return;
  }
  REQUIRE(value, "no output may be left out");
  context.succeeds(ort::GetTensorMutableData(value, &data));
  context.succeeds(ort::GetTensorMemoryInfo(value, &device));
}

int64_t row_width(const std::vector<int64_t>& shape) {
  int64_t width = shape.empty() || shape[0] < 0 ? -1 : 1;
  for (size_t axis = 1; axis < shape.size() && width >= 0; ++axis) {
    if (shape[axis] < 0 || __builtin_mul_overflow(width, shape[axis], &width)) {
      return -1;
    }
  }
  return width;
}

Memory::Memory(Context& context, const OrtMemoryInfo* device, size_t bytes) {
  if (!bytes || !context.succeeds(ort::KernelContext_GetAllocator(context.handle, device, &allocator_))) {
    return;
  }
  int device_type;
  ort::MemoryInfoGetDeviceType(device, &device_type);
  if (device_type == ort::kCpuDevice) {
    context.succeeds(ort::AllocatorAlloc(allocator_, bytes, &data_));
  } else {  // tied to the stream, so that no other run is given it while our launches are pending
    context.succeeds(ort::KernelContext_GetScratchBuffer(context.handle, device, bytes, &data_));
  }
  REQUIRE(data_, "there is not enough memory");
}

Memory::~Memory() {
  if (data_) {
    ort::ReleaseStatus(ort::AllocatorFree(allocator_, data_));
  }
  if (allocator_) {
    ort::ReleaseAllocator(allocator_);
  }
}

}  // namespace onnx_ops
