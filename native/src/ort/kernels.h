// The list of kernels: one for each name in docs/reference/custom-ops.md, on each device.
#pragma once

#include "ops/join.h"
#include "ops/order.h"
#include "ops/reduce.h"
#include "ops/repeat.h"
#include "ops/scan.h"
#include "ops/within.h"
#include "points/search.h"
#include "program/call.h"

namespace onnx_ops {

constexpr char kCuda[] = "CUDAExecutionProvider";
#ifdef ONNX_OPS_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

struct Device {
  const char* provider;
  void (*reduce_rows)(const Problem&, Context&);
  void (*reduce_groups)(const Problem&, Context&);
  void (*sort)(const Lines&, Context&);
  void (*search)(const Lines&, Context&);
  void (*repeat)(const Repeats&, Context&);
  void (*join)(const Parts&, Context&);
  void (*scan)(const Scan&, Context&);
  void (*within)(const Within&, Context&);
  void (*search_points)(const PointSearch&, Context&);
  void (*run)(const Call&, Context&);
  void (*prepare)(const Program&, Type, const OrtKernelInfo*) = nullptr;  // as the session starts
};

struct Kernel {
  char name[64];
  const Device* device;
  std::vector<Type> inputs;
  Type output;
  bool takes_shape;  // as its first input, which then stays on the host
  void (*compute)(const Kernel&, Context&);

  // What its name says: the traits of a reduction, or the second of another family's two ways.
  Traits traits;
  bool is_second_way;

  int format = 0;        // of its program, if it has one
  Program program = {};  // of the node in hand

  // It then takes any number of further inputs and outputs.
  bool has_program() const { return format; }
};

std::vector<Kernel> all_kernels();

int compiled_kernels();

}  // namespace onnx_ops
