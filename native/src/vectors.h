// Running a loop with the widest vector instructions that the processor has.
#pragma once

#define INLINED __attribute__((always_inline))

// For a loop around vector instructions, which Clang would otherwise spend long on unrolling.
#ifdef __clang__
#define ONE_AT_A_TIME _Pragma("clang loop unroll(disable) vectorize(disable)")
#else
#define ONE_AT_A_TIME
#endif

namespace onnx_ops {

// Every processor of an architecture has the baseline.
enum class Vectors { kBaseline, kAvx2, kAvx512 };

#ifdef __x86_64__
constexpr const char* kVectorNames[] = {"sse2", "avx2", "avx512"};
#else
constexpr const char* kVectorNames[] = {"neon"};
#endif

// The environment variable ONNX_OPS_VECTORS may name narrower ones, so that each kind can be tested.
Vectors widest_vectors();

#ifdef __x86_64__
template <class Body>
__attribute__((target("avx512f,avx512bw"))) void with_avx512(Body body) {
  body();
}

template <class Body>
__attribute__((target("avx2"))) void with_avx2(Body body) {
  body();
}
#endif

// `body` and all that it calls must be INLINED, so that they are compiled for each kind of processor.
template <class Body>
void with_widest_vectors(Body body) {
#ifdef __x86_64__
  if (widest_vectors() == Vectors::kAvx512) return with_avx512(body);
  if (widest_vectors() == Vectors::kAvx2) return with_avx2(body);
#endif
  body();
}

}  // namespace onnx_ops
