// What the core needs from the compiler, alike on the host and the device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define PACE_HD __host__ __device__ __forceinline__
#define PACE_OUT_OF_LINE __host__ __device__ __noinline__ inline
#elif defined(PACE_ISA)
// Code for one instruction set must leave no copy that the linker could hand to another.
#define PACE_HD __attribute__((always_inline)) inline
#define PACE_OUT_OF_LINE __attribute__((noinline, unused)) static
#else
#define PACE_HD inline
#define PACE_OUT_OF_LINE __attribute__((noinline)) inline
#endif

#ifdef __CUDA_ARCH__
#define PACE_UNROLL _Pragma("unroll")
#define PACE_PRAGMA(text) _Pragma(#text)
#define PACE_UNROLL_BY(count) PACE_PRAGMA(unroll(count))
#else
#define PACE_UNROLL
#define PACE_UNROLL_BY(count)
#endif
#define PACE_NO_UNROLL PACE_UNROLL_BY(1)

// The core works on batches of N elements: registers on a GPU, SIMD lanes on a CPU.
#define PACE_EACH(e, N) \
  PACE_UNROLL           \
  for (int e = 0; e < (N); ++e)

namespace pace {

template <class To, class From>
PACE_HD To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
PACE_HD constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
PACE_HD constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

// NaN passes through.
template <class T>
PACE_HD constexpr T clamp(T value, T low, T high) {
  return smaller(larger(value, low), high);
}

template <class T>
PACE_HD constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
PACE_HD constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

// On a GPU, hides where an address in shared memory came from. Short of registers, the compiler
// would otherwise work it out again at every use.
template <class Element>
PACE_HD Element* kept(Element* shared) {
#ifdef __CUDA_ARCH__
  uint32_t address = __cvta_generic_to_shared(shared);
  asm volatile("" : "+r"(address));
  return static_cast<Element*>(__cvta_shared_to_generic(address));
#else
  return shared;
#endif
}

// The bits needed to write `value`; 0 for 0.
PACE_HD int bit_width(uint32_t value) {
#ifdef __CUDA_ARCH__
  return 32 - __clz(value);
#else
  return value ? 32 - __builtin_clz(value) : 0;
#endif
}

}  // namespace pace
