#include "cpu/tile_loops.h"

template struct onnx_ops::Loops<double>;
