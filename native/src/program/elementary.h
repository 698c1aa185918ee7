// Exponentials, logarithms and their kin, within a few units in the last place.
//
// The CPU's have no branches, so that a loop over one vectorises.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "ort/runtime.h"

namespace onnx_ops {

template <class T, bool = std::is_floating_point_v<T>>
struct Format {
  static constexpr bool kIsWide = sizeof(T) == 8;
  using Number = T;
  using Bits = std::conditional_t<kIsWide, uint64_t, uint32_t>;
  static constexpr int kFraction = kIsWide ? 52 : 23, kBias = kIsWide ? 1023 : 127;
  static constexpr Bits kSign = Bits(1) << (8 * sizeof(T) - 1);
  static constexpr T kWhole = Bits(1) << kFraction;  // from here on, every number is whole
};

// A vector has the format of its numbers.
template <class Vector>
struct Format<Vector, false> : Format<std::decay_t<decltype(Vector()[0])>> {
  typedef typename Format<typename Format::Number>::Bits Bits __attribute__((vector_size(sizeof(Vector))));
};

template <class T>
ON_BOTH auto bits_of(T x) {
  return bits_as<typename Format<T>::Bits>(x);
}

// Of a number, or of a vector of them.
template <class T>
ON_BOTH T magnitude(T x) {
  return bits_as<T>(bits_of(x) & ~Format<T>::kSign);
}

template <class T>
ON_BOTH T with_sign_of(T positive, T x) {
  return bits_as<T>(bits_of(positive) | (bits_of(x) & Format<T>::kSign));
}

// clang-format off
ALSO_AS_TEXT(kHalfText,
// Adding a number whose last place is that of a float16 does the rounding.
ON_BOTH float rounded_to_half(float x) {
  const float size = magnitude(x), normal = size < 0x1p-14f ? 0x1p-14f : size;
  const float coarse = bits_as<float>((bits_of(normal) & 0x7f800000u) + (13u << 23));
  return with_sign_of(size >= 65520.f ? INFINITY : size + coarse - coarse, x);
}
)
// clang-format on

// clang-format off
#define ONNX_OPS_FROM_CUDAS_LIBRARY \
  template <class T> ON_BOTH T exponential(T x) { return exp(x); } \
  template <class T> ON_BOTH T one_plus_exponential(T x) { return 1 + exp(x); } \
  template <class T> ON_BOTH T exponential_less_one(T x) { return expm1(x); } \
  template <class T> ON_BOTH T logarithm(T x) { return log(x); } \
  template <class T> ON_BOTH T logarithm_of_one_plus(T x) { return log1p(x); } \
  template <class T> ON_BOTH T error_function(T x) { return erf(x); } \
  template <class T> ON_BOTH T sine(T x) { return sin(x); } \
  template <class T> ON_BOTH T cosine(T x) { return cos(x); }
// clang-format on

#ifdef __CUDA_ARCH__
ONNX_OPS_FROM_CUDAS_LIBRARY
#else

// A constant, as a number or in every place of a vector.
template <class T>
ON_BOTH T all(double constant) {
  return typename Format<T>::Number(constant) - T();
}

// One instruction where the processor has it. So these functions, unlike sums, differ a little between processors.
template <class T>
ON_BOTH T multiply_add(T a, T b, T c) {
#ifdef __clang__
#pragma clang fp contract(on)
#endif
  return a * b + c;
}

// ln 2 in two parts. The first has so few digits that its product with any exponent is exact.
constexpr double kLn2Head = 0.693359375, kLn2Tail = -2.1219444005469058e-4;

constexpr double factorial(int n) { return n ? n * factorial(n - 1) : 1; }

struct OfExponential {  // (e^x - 1) / x
  static constexpr double coefficient(int n) { return 1 / factorial(n + 1); }
};
struct OfTwiceTheExponential {
  static constexpr double coefficient(int n) { return 2 / factorial(n); }
};
struct FittedToTwiceTheExponential {  // for the least relative error, 1e-7, where x is within ln 2 / 2 of 0
  static constexpr double kOnce[] = {1, 0.999999707, 0.499991488, 0.16667637, 0.0418980225, 0.0082902978};
  static constexpr double coefficient(int n) { return 2 * kOnce[n]; }
};
struct OfAreaTangent {  // atanh(s) / s, in s^2
  static constexpr double coefficient(int n) { return 1. / (2 * n + 1); }
};
struct OfSine {  // sin(x) / x, in x^2
  static constexpr double coefficient(int n) { return (n % 2 ? -1 : 1) / factorial(2 * n + 1); }
};
struct OfErrorFunction {  // erf(x) / x, in x^2
  static constexpr double coefficient(int n) {
    return (n % 2 ? -1 : 1) * 1.1283791670955126 / factorial(n) / (2 * n + 1);
  }
};

// The first terms of a series.
template <class Series, int terms, int first = 0, class T>
ON_BOTH T series(T x) {
  constexpr double kCoefficient = Series::coefficient(first);
  if constexpr (first + 1 == terms) {
    return all<T>(kCoefficient);
  } else {
    return multiply_add(x, series<Series, terms, first + 1>(x), all<T>(kCoefficient));
  }
}

// GCC keeps a number within a limit by one instruction only if it does not know the limit. Adding these hides it.
extern const char kHiddenZeros[64];

template <class T>
ON_BOTH T clamped(T x, double lowest, double highest) {
  T zero;
  memcpy(&zero, kHiddenZeros, sizeof zero);
  const T low = all<T>(lowest) + zero, high = all<T>(highest) + zero;
  x = x > high ? high : x;
  return x < low ? low : x;
}

// x, kept within some limits, is `small` and a whole number of times ln 2.
template <class T>
struct Remainder {
  ON_BOTH Remainder(T x, double lowest, double highest, int bias) {
    const T rounder = all<T>(1.5 * Format<T>::kWhole + bias);
    x = clamped(x, lowest, highest);
    const T shifted = multiply_add(x, all<T>(1.4426950408889634), rounder), twos = shifted - rounder;
    small = multiply_add(twos, all<T>(-kLn2Tail), multiply_add(twos, all<T>(-kLn2Head), x));
    exponent = bits_of(shifted);
  }

  T small;
  typename Format<T>::Bits exponent;  // its low bits are that number plus the bias
};

template <class T>
ON_BOTH T power_of_two(typename Format<T>::Bits biased_exponent) {
  return bits_as<T>(biased_exponent << Format<T>::kFraction);
}

// e^x is (1 + rest) * one * other. A single power of two would overflow and underflow too early.
template <class T>
struct Exponential {
  ON_BOTH explicit Exponential(T x) {
    using F = Format<T>;
    constexpr double kLimit = (F::kBias + F::kFraction + 2) * kLn2Head;
    const auto [small, exponents] = Remainder<T>(x, -kLimit, kLimit, 2 * F::kBias);
    rest = small * series<OfExponential, F::kIsWide ? 13 : 7>(small);
    one = power_of_two<T>(exponents / 2);
    other = power_of_two<T>(exponents - exponents / 2);
  }

  T rest, one, other;
};

template <class T>
ON_BOTH T exponential(T x) {
  const Exponential<T> e(x);
  return multiply_add(e.rest, e.one, e.one) * e.other;
}

// Beside 1 nothing underflows, so one power of two will do. It is halved, or it would overflow too early.
template <class T>
ON_BOTH T one_plus_exponential(T x) {
  using F = Format<T>;
  using Series = std::conditional_t<F::kIsWide, OfTwiceTheExponential, FittedToTwiceTheExponential>;
  constexpr double kOverflowing = (F::kBias + 1.125) * kLn2Head;
  const auto [small, exponent] = Remainder<T>(x, -kOverflowing / 2, kOverflowing, F::kBias - 1);
  return multiply_add(series<Series, F::kIsWide ? 14 : 6>(small), power_of_two<T>(exponent), all<T>(1));
}

// For x up to 0.
template <class T>
ON_BOTH T exponential_less_one(T x) {
  const Exponential<T> e(x);
  const T power = e.one * e.other;
  return e.rest * power + (power - 1);
}

// For x from -0.3 to 1.
template <class T>
ON_BOTH T logarithm_of_one_plus(T x) {
  const T twice = x / (1 + x / 2);
  return twice * series<OfAreaTangent, Format<T>::kIsWide ? 16 : 7>(twice * twice / 4);
}

template <class T>
ON_BOTH T logarithm(T x) {
  using F = Format<T>;
  const bool is_tiny = x < std::numeric_limits<T>::min();
  const auto bits = bits_of(is_tiny ? x * F::kWhole : x);
  // The power of two that leaves a factor between the roots of 1/2 and of 2.
  const auto exponent = (bits + bits_of(T(1)) - bits_of(T(0.7071067811865476))) >> F::kFraction;
  const T factor = bits_as<T>(bits + bits_of(T(1)) - (exponent << F::kFraction));
  const T twos =
      bits_as<T>(exponent | bits_of(F::kWhole)) - F::kWhole - (is_tiny ? T(F::kBias + F::kFraction) : T(F::kBias));
  const T finite = twos * T(kLn2Head) + (twos * T(kLn2Tail) + logarithm_of_one_plus(factor - 1));
  const T positive = x < T(INFINITY) ? finite : x, other = x == 0 ? T(-INFINITY) : T(NAN);
  return x > 0 ? positive : other;
}

// From 1 on, formula 7.1.26 of Abramowitz and Stegun's handbook.
ON_BOTH float error_function(float x) {
  const float size = magnitude(x), t = 1 / (1 + 0.3275911f * size);
  const float tail =
      t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const float near = size * series<OfErrorFunction, 10>(x * x), far = 1 - tail * exponential(-x * x);
  return with_sign_of(size < 1 ? near : far, x);
}

ON_BOTH double error_function(double x) { return std::erf(x); }

// Beyond this, `sine` and `cosine` of a float lose digits, and their caller must take the C library's.
constexpr float kLargestAngle = 1 << 20;

// sin(x + half_turns * pi). The first part of pi has so few digits that its multiples are exact.
ON_BOTH float shifted_sine(float x, double half_turns) {
  constexpr double kPiHead = 3.1415926534682512, kPiTail = 1.2154201013012384e-10;
  constexpr double kRounder = 1.5 * Format<double>::kWhole;
  const double shifted = x * 0.3183098861837907 + half_turns + kRounder;
  const double removed = shifted - kRounder - half_turns;
  const float small = x - removed * kPiHead - removed * kPiTail;
  const float size = small * series<OfSine, 7>(small * small);
  return bits_as<float>(bits_of(size) ^ uint32_t(bits_of(shifted)) << 31);
}

ON_BOTH float sine(float x) { return shifted_sine(x, 0); }
ON_BOTH float cosine(float x) { return shifted_sine(x, 0.5); }
ON_BOTH double sine(double x) { return std::sin(x); }
ON_BOTH double cosine(double x) { return std::cos(x); }
#endif

// clang-format off
ALSO_AS_TEXT(kTangentText,
template <class T>
ON_BOTH T hyperbolic_tangent(T x) {
  const T below_one = magnitude(exponential_less_one(-2 * magnitude(x)));
  return with_sign_of(below_one / (2 - below_one), x);
}
)
// clang-format on

}  // namespace onnx_ops
