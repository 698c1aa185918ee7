// Asking the processor which vector instructions it has, and who made it.
#include "cpu/vectors.h"

#include <cstdlib>
#include <cstring>

#include "program/elementary.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace onnx_ops {
namespace {

// The processor must have the instructions, and the system must save their registers.
Vectors supported() {
#ifdef __x86_64__
  constexpr unsigned kAvxRegisters = 0x06, kAvx512Registers = 0xe6;
  unsigned a, b, c, d, saved;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE)) {
    return Vectors::kBaseline;
  }
  const bool has_fma = c & bit_FMA;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) {
    return Vectors::kBaseline;
  }
  if (b & bit_AVX512F && b & bit_AVX512BW && (saved & kAvx512Registers) == kAvx512Registers) {
    return Vectors::kAvx512;
  }
  if (b & bit_AVX2 && has_fma && (saved & kAvxRegisters) == kAvxRegisters) {
    return Vectors::kAvx2;
  }
#endif
  return Vectors::kBaseline;
}

Vectors chosen() {
  const Vectors widest = supported();
  const char* const asked = getenv("ONNX_OPS_VECTORS");
  for (int kind = 0; asked && kind < static_cast<int>(widest); ++kind) {
    if (!strcmp(asked, kVectorNames[kind])) {
      return static_cast<Vectors>(kind);
    }
  }
  return widest;
}

bool is_made_by_amd() {
#ifdef __x86_64__
  unsigned a, b, c, d;
  if (__get_cpuid(0, &a, &b, &c, &d)) {
    return b == signature_AMD_ebx;
  }
#endif
  return false;
}

}  // namespace

const Vectors kWidestVectors = chosen();

const bool kIsAmdWithAvx512 = kWidestVectors == Vectors::kAvx512 && is_made_by_amd();

alignas(kLineBytes) const char kHiddenZeros[64] = {};

}  // namespace onnx_ops
