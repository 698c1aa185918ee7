// The steps of a program that work on single elements. onnx_ops/kernels/steps.py has the same in standard operators.
#pragma once

#include "program/elementary.h"

// Each function's name, how many operands it takes, and its value for `a`, `b` and `c`. NaN goes as in PyTorch.
#define ONNX_OPS_FOR_EACH_FUNCTION(FUNCTION)                                                 \
  FUNCTION(neg, 1, -a)                                                                       \
  FUNCTION(abs, 1, magnitude(a))                                                             \
  FUNCTION(sqrt, 1, std::sqrt(a))                                                            \
  FUNCTION(exp, 1, exponential(a))                                                           \
  FUNCTION(log, 1, logarithm(a))                                                             \
  FUNCTION(erf, 1, error_function(a))                                                        \
  FUNCTION(tanh, 1, hyperbolic_tangent(a))                                                   \
  FUNCTION(sigmoid, 1, 1 / one_plus_exponential(-a))                                         \
  FUNCTION(softplus, 1, (a > 0 ? a : 0) + logarithm_of_one_plus(exponential(-magnitude(a)))) \
  FUNCTION(relu, 1, either(a < 0, T(), a))                                                   \
  FUNCTION(elu, 1, either(a < 0, exponential_less_one(-magnitude(a)), a))                    \
  FUNCTION(half, 1, rounded_to_half(a))                                                      \
  FUNCTION(add, 2, a + b)                                                                    \
  FUNCTION(sub, 2, a - b)                                                                    \
  FUNCTION(mul, 2, (a) * (b))                                                                \
  FUNCTION(div, 2, a / b)                                                                    \
  FUNCTION(pow, 2, std::pow(a, b))                                                           \
  FUNCTION(max, 2, either_apart(b != b, b, either(a < b, b, a)))                             \
  FUNCTION(min, 2, either_apart(b != b, b, either(b < a, b, a)))                             \
  FUNCTION(leaky_relu, 2, either(a > 0, a, (a) * (b)))                                       \
  FUNCTION(less, 2, a < b ? T(1) : T(0))                                                     \
  FUNCTION(less_or_equal, 2, a <= b ? T(1) : T(0))                                           \
  FUNCTION(equal, 2, a == b ? T(1) : T(0))                                                   \
  FUNCTION(where, 3, a != 0 ? b : c)

namespace onnx_ops {

// Both sides are computed first, which leaves no branch.
template <class Condition, class T>
ON_BOTH T either(Condition condition, T then, T otherwise) {
  return condition ? then : otherwise;
}

// For a choice that follows another. GCC would merge the two, and then take a vector number by number.
// Choosing among bits prevents that. A single number, as on CUDA, has no need of it.
template <class Condition, class T>
ON_BOTH T either_apart(Condition condition, T then, T otherwise) {
  if constexpr (std::is_floating_point_v<T>) {
    return either(condition, then, otherwise);
  } else {
    return bits_as<T>(either(condition, bits_of(then), bits_of(otherwise)));
  }
}

enum class Function : uint8_t {
#define ONNX_OPS_NAME(name, ...) name,
  ONNX_OPS_FOR_EACH_FUNCTION(ONNX_OPS_NAME)
#undef ONNX_OPS_NAME
};

// Those that take a series.
constexpr bool is_long(Function f) { return f == Function::elu || (f >= Function::exp && f <= Function::softplus); }

// Those that the CPU joins into chains. Their formulas must hold for vectors of numbers.
constexpr bool is_link(Function f) {
  const bool is_of_two = f >= Function::add && f <= Function::leaky_relu && f != Function::pow;
  const bool has_a_short_series = f == Function::exp || f == Function::sigmoid;
  return is_of_two || has_a_short_series || f == Function::neg || f == Function::abs || f == Function::relu;
}

template <Function>
struct Formula;

#define ONNX_OPS_DEFINE(name, operands, value)                             \
  template <>                                                              \
  struct Formula<Function::name> {                                         \
    static constexpr int kOperands = operands;                             \
    static constexpr bool kIsLong = is_long(Function::name);               \
    static constexpr bool kIsLink = is_link(Function::name);               \
    template <class T>                                                     \
    static ON_BOTH T of(T a, [[maybe_unused]] T b, [[maybe_unused]] T c) { \
      return value;                                                        \
    }                                                                      \
  };
ONNX_OPS_FOR_EACH_FUNCTION(ONNX_OPS_DEFINE)
#undef ONNX_OPS_DEFINE

// Calls `visit` with the function's Formula.
template <class Visit>
ON_DEVICE void with_formula(Function function, Visit visit) {
  switch (function) {
#define ONNX_OPS_CASE(name, ...) \
  case Function::name:           \
    return visit(Formula<Function::name>());
    ONNX_OPS_FOR_EACH_FUNCTION(ONNX_OPS_CASE)
#undef ONNX_OPS_CASE
  }
}

}  // namespace onnx_ops
