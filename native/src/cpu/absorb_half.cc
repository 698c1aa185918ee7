#include "cpu/absorb_loops.h"

template struct onnx_ops::Absorber<float, onnx_ops::Half>;
