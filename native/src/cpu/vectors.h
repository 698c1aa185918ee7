// Running a loop with the widest vector instructions that the processor has.
#pragma once

#include <cstdint>
#include <type_traits>

#define INLINED __attribute__((always_inline))

// For a loop around vector instructions, which Clang would otherwise spend long on unrolling.
#ifdef __clang__
#define ONE_AT_A_TIME _Pragma("clang loop unroll(disable) vectorize(disable)")
#define FOUR_AT_A_TIME _Pragma("clang loop unroll_count(4) vectorize(disable)")
#define SIDE_BY_SIDE _Pragma("clang loop vectorize(assume_safety) interleave_count(4) unroll(disable)")
#else
#define SIDE_BY_SIDE _Pragma("omp simd simdlen(32)")
#define ONE_AT_A_TIME
#define FOUR_AT_A_TIME _Pragma("GCC unroll 4")
#endif

namespace onnx_ops {

// A loop of fixed length becomes a few vector instructions, with no set-up.
template <int length>
using Length = std::integral_constant<int, length>;

// Every processor of an architecture has the baseline.
enum class Vectors { kBaseline, kAvx2, kAvx512 };

#ifdef __x86_64__
constexpr const char* kVectorNames[] = {"sse2", "avx2", "avx512"};
#else
constexpr const char* kVectorNames[] = {"neon"};
#endif

// The environment variable ONNX_OPS_VECTORS may name narrower ones, so that each kind can be tested.
extern const Vectors kWidestVectors;

#ifdef __x86_64__
template <class Body>
__attribute__((target("avx512f,avx512bw"))) void with_avx512(Body body) {
  body(Length<64>());
}

template <class Body>
__attribute__((target("avx2,fma"))) void with_avx2(Body body) {
  body(Length<32>());
}
#endif

// Calls `body` with the bytes of the widest vectors, as a type.
// It and all that it calls must be INLINED, so that they are compiled for each kind of processor.
template <class Body>
void with_vector_bytes(Body body) {
#ifdef __x86_64__
  if (kWidestVectors == Vectors::kAvx512) {
    return with_avx512(body);
  }
  if (kWidestVectors == Vectors::kAvx2) {
    return with_avx2(body);
  }
#endif
  body(Length<16>());
}

// The same, for a body that leaves its vectors to the compiler.
template <class Body>
void with_widest_vectors(Body body) {
  with_vector_bytes([=](auto) INLINED { body(); });
}

constexpr int kLineBytes = 64;

// Where a line is fetched to. The second-level cache can wait for several times as many lines as the first.
struct FirstLevel {};
struct SecondLevel {};

inline INLINED void fetch_line(const void* address, FirstLevel) { __builtin_prefetch(address, 0, 3); }
inline INLINED void fetch_line(const void* address, SecondLevel = {}) { __builtin_prefetch(address, 0, 2); }

// AMD's processors with AVX-512 read a program's rows up to a third faster by way of the first.
extern const bool kIsAmdWithAvx512;

// Like `with_vector_bytes`, and `body` also gets the cache for its rows. A choice at each line would cost a tenth.
template <class Body>
void with_vector_bytes_and_cache(Body body) {
#ifdef __x86_64__
  if (kIsAmdWithAvx512) {
    return with_avx512([=](auto bytes) INLINED { body(bytes, FirstLevel()); });
  }
#endif
  with_vector_bytes([=](auto bytes) INLINED { body(bytes, SecondLevel()); });
}

// Calls `visit` with each number below `count`, with no loop. So the numbers can name registers.
template <int count, class Visit>
inline INLINED void written_out(Visit visit) {
  if constexpr (count > 1) {
    written_out<count - 1>(visit);
  }
  visit(count - 1);
}

// Calls `visit` with a length from 1 to `longest` as a type, and for any other with 0.
template <int longest = 4, class Visit>
void with_short_length(int64_t length, Visit visit) {
  if constexpr (longest > 0) {
    if (length != longest) {
      return with_short_length<longest - 1>(length, visit);
    }
  }
  visit(Length<longest>());
}

}  // namespace onnx_ops
