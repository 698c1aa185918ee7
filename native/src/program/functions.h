// The steps of a program that work on single elements. onnx_ops/kernels/steps.py has the same in standard operators.
#pragma once

#include "program/elementary.h"

// Each function's name, its number of operands, the format that added it, its Kind, and its value for `a`, `b` and `c`.
// NaN goes as in PyTorch.
#define ONNX_OPS_FOR_EACH_FUNCTION(FUNCTION)                                                           \
  FUNCTION(neg, 1, 2, kLink, -a)                                                                       \
  FUNCTION(abs, 1, 2, kLink, magnitude(a))                                                             \
  FUNCTION(sqrt, 1, 2, kPlain, std::sqrt(a))                                                           \
  FUNCTION(exp, 1, 2, kLongLink, exponential(a))                                                       \
  FUNCTION(log, 1, 2, kLong, logarithm(a))                                                             \
  FUNCTION(erf, 1, 2, kLong, error_function(a))                                                        \
  FUNCTION(tanh, 1, 2, kLong, hyperbolic_tangent(a))                                                   \
  FUNCTION(sigmoid, 1, 2, kLongLink, 1 / one_plus_exponential(-a))                                     \
  FUNCTION(softplus, 1, 2, kLong, (a > 0 ? a : 0) + logarithm_of_one_plus(exponential(-magnitude(a)))) \
  FUNCTION(sin, 1, 3, kLong, sine(a))                                                                  \
  FUNCTION(cos, 1, 3, kLong, cosine(a))                                                                \
  FUNCTION(relu, 1, 2, kLink, either(a < 0, T(), a))                                                   \
  FUNCTION(elu, 1, 2, kLong, either(a < 0, exponential_less_one(-magnitude(a)), a))                    \
  FUNCTION(half, 1, 2, kPlain, rounded_to_half(a))                                                     \
  FUNCTION(add, 2, 2, kLink, a + b)                                                                    \
  FUNCTION(sub, 2, 2, kLink, a - b)                                                                    \
  FUNCTION(mul, 2, 2, kLink, (a) * (b))                                                                \
  FUNCTION(div, 2, 2, kLink, a / b)                                                                    \
  FUNCTION(pow, 2, 2, kPlain, std::pow(a, b))                                                          \
  FUNCTION(max, 2, 2, kLink, either_apart(b != b, b, either(a < b, b, a)))                             \
  FUNCTION(min, 2, 2, kLink, either_apart(b != b, b, either(b < a, b, a)))                             \
  FUNCTION(leaky_relu, 2, 2, kLink, either(a > 0, a, (a) * (b)))                                       \
  FUNCTION(less, 2, 2, kPlain, a < b ? T(1) : T(0))                                                    \
  FUNCTION(less_or_equal, 2, 2, kPlain, a <= b ? T(1) : T(0))                                          \
  FUNCTION(equal, 2, 2, kPlain, a == b ? T(1) : T(0))                                                  \
  FUNCTION(where, 3, 2, kPlain, a != 0 ? b : c)

namespace onnx_ops {

// clang-format off
ALSO_AS_TEXT(kEitherText,
// Both sides are computed first, which leaves no branch.
template <class Condition, class T>
ON_BOTH T either(Condition condition, T then, T otherwise) {
  return condition ? then : otherwise;
}
)
// clang-format on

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

// A long function takes a series. The CPU joins links into chains, so their formulas must hold for vectors of numbers.
enum class Kind { kPlain, kLink, kLong, kLongLink };

constexpr Kind kKinds[] = {
#define ONNX_OPS_KIND(name, operands, format, kind, value) Kind::kind,
    ONNX_OPS_FOR_EACH_FUNCTION(ONNX_OPS_KIND)
#undef ONNX_OPS_KIND
};

constexpr bool is_long(Function f) { return kKinds[int(f)] == Kind::kLong || kKinds[int(f)] == Kind::kLongLink; }
constexpr bool is_link(Function f) { return kKinds[int(f)] == Kind::kLink || kKinds[int(f)] == Kind::kLongLink; }

template <Function>
struct Formula;

#define ONNX_OPS_DEFINE(name, operands, format, kind, value)               \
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
