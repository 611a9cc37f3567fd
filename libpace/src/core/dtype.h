// The four element types: conversions, each rounding once to nearest even, and typed access.
#pragma once

#include "core/ieee.h"
#include "pace.h"

namespace pace {

template <class T>
constexpr pace_dtype kDtypeOf = sizeof(T) == 8 ? PACE_FLOAT64 : PACE_FLOAT32;

// A dtype that is known at compile time.
template <pace_dtype kDtype>
using Known = std::integral_constant<pace_dtype, kDtype>;

// Switches over dtypes go through the enum and have no default, so the compiler names every one
// that a new dtype must join. The entry points have refused all other values.
PACE_HD constexpr int size_of(pace_dtype dtype) {
  switch (pace_dtypes(dtype)) {
    case PACE_FLOAT64:
      return 8;
    case PACE_FLOAT32:
      return 4;
    case PACE_FLOAT16:
    case PACE_BFLOAT16:
      return 2;
  }
  __builtin_unreachable();
}

PACE_HD constexpr pace_dtype arithmetic_dtype(pace_dtype a, pace_dtype b) {
  return a == PACE_FLOAT64 || b == PACE_FLOAT64 ? PACE_FLOAT64 : PACE_FLOAT32;
}

// Calls visit(T{}) with the arithmetic type: double if either dtype is float64, else float.
template <class Visit>
auto with_arithmetic(pace_dtype a, pace_dtype b, Visit visit) {
  return arithmetic_dtype(a, b) == PACE_FLOAT64 ? visit(double{}) : visit(float{});
}

// The least and the greatest of a dtype's normal numbers.
struct NormalRange {
  double least, greatest;
};

PACE_HD constexpr NormalRange normal_range(pace_dtype dtype) {
  switch (pace_dtypes(dtype)) {
    case PACE_FLOAT64:
      return {0x1p-1022, Ieee<double>::kMax};
    case PACE_FLOAT32:
      return {0x1p-126, Ieee<float>::kMax};
    case PACE_FLOAT16:
      return {0x1p-14, 65504};
    case PACE_BFLOAT16:
      return {0x1p-126, 0x1.fep127};
  }
  __builtin_unreachable();
}

PACE_HD float from_float16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  const uint32_t shifted = uint32_t(bits & 0x7fff) << 13;
  const uint32_t normal = shifted + ((shifted >= 0x0f800000 ? 224u : 112u) << 23);
  const float subnormal = bit_cast<float>(shifted + (113u << 23)) - 0x1p-14f;
  const uint32_t size = shifted < 0x00800000 ? bit_cast<uint32_t>(subnormal) : normal;
  return bit_cast<float>(size | uint32_t(bits & 0x8000) << 16);
#endif
}

PACE_HD uint16_t to_float16(float value) {
#ifdef __CUDA_ARCH__
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const uint32_t size = bit_cast<uint32_t>(magnitude(value));
  const uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // Next to 0.5, floats are as far apart as float16's subnormals.
  const uint32_t subnormal = bit_cast<uint32_t>(magnitude(value) + 0.5f) - 0x3f000000;
  const uint32_t finite = size < 113u << 23 ? subnormal : smaller(normal, 0x7c00u);
  return uint16_t((size > 0x7f800000 ? 0x7e00 : finite) | (bits_of(value) >> 16 & 0x8000));
#endif
}

PACE_HD float from_bfloat16(uint16_t bits) { return bit_cast<float>(uint32_t(bits) << 16); }

PACE_HD uint16_t to_bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  return uint16_t(is_nan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
#endif
}

// A float that rounds to either 16-bit type just as `value` does.
PACE_HD float toward_16_bits(float value) { return value; }
PACE_HD float toward_16_bits(double value) {
  const float nearest = float(value);
  return round_to_odd(nearest, value - double(nearest));
}

PACE_HD float from_16_bits(uint16_t bits, pace_dtype dtype) {
  switch (pace_dtypes(dtype)) {
    case PACE_FLOAT16:
      return from_float16(bits);
    case PACE_BFLOAT16:
      return from_bfloat16(bits);
    case PACE_FLOAT32:
    case PACE_FLOAT64:
      break;
  }
  __builtin_unreachable();
}

template <class T>
PACE_HD uint16_t to_16_bits(T value, pace_dtype dtype) {
  const float near = toward_16_bits(value);
  switch (pace_dtypes(dtype)) {
    case PACE_FLOAT16:
      return to_float16(near);
    case PACE_BFLOAT16:
      return to_bfloat16(near);
    case PACE_FLOAT32:
    case PACE_FLOAT64:
      break;
  }
  __builtin_unreachable();
}

// Two 16-bit numbers in one word.
PACE_HD uint32_t narrow_pair(float low, float high, pace_dtype dtype) {
#if __CUDA_ARCH__ >= 800
  uint32_t pair;
  if (dtype == PACE_FLOAT16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return to_16_bits(low, dtype) | uint32_t(to_16_bits(high, dtype)) << 16;
#endif
}

template <class T>
PACE_HD T round_to(T value, pace_dtype dtype) {
  switch (pace_dtypes(dtype)) {
    case PACE_FLOAT64:
      return value;
    case PACE_FLOAT32:
      return T(float(value));
    case PACE_FLOAT16:
      return from_float16(to_16_bits(value, PACE_FLOAT16));
    case PACE_BFLOAT16:
      return from_bfloat16(to_16_bits(value, PACE_BFLOAT16));
  }
  __builtin_unreachable();
}

// Rounds a batch, with one branch for all its elements.
template <class T, int N>
PACE_HD void round_each(const T (&values)[N], pace_dtype dtype, T (&rounded)[N]) {
  const auto round = [&](pace_dtype known) {
    PACE_EACH(e, N) rounded[e] = round_to(values[e], known);
  };
  switch (pace_dtypes(dtype)) {
    case PACE_FLOAT64:
      return round(PACE_FLOAT64);
    case PACE_FLOAT32:
      return round(PACE_FLOAT32);
    case PACE_FLOAT16:
      return round(PACE_FLOAT16);
    case PACE_BFLOAT16:
      return round(PACE_BFLOAT16);
  }
  __builtin_unreachable();
}

// read and write take any alignment.
template <class Stored>
PACE_HD Stored read(const char* address) {
#ifdef __CUDA_ARCH__
  if (uintptr_t(address) % sizeof(Stored) == 0) return *reinterpret_cast<const Stored*>(address);
#endif
  Stored value;
  memcpy(&value, address, sizeof value);
  return value;
}

template <class Stored>
PACE_HD void write(char* address, Stored value) {
#ifdef __CUDA_ARCH__
  if (uintptr_t(address) % sizeof(Stored) == 0) {
    *reinterpret_cast<Stored*>(address) = value;
    return;
  }
#endif
  memcpy(address, &value, sizeof value);
}

template <class T>
PACE_HD T load(const char* address, pace_dtype dtype) {
  switch (pace_dtypes(dtype)) {
    case PACE_FLOAT32:
      return read<float>(address);
    case PACE_FLOAT64:
      return T(read<double>(address));
    case PACE_FLOAT16:
    case PACE_BFLOAT16:
      return from_16_bits(read<uint16_t>(address), dtype);
  }
  __builtin_unreachable();
}

template <class T>
PACE_HD void store(char* address, pace_dtype dtype, T value) {
  switch (pace_dtypes(dtype)) {
    case PACE_FLOAT32:
      return write(address, float(value));
    case PACE_FLOAT64:
      return write(address, double(value));
    case PACE_FLOAT16:
    case PACE_BFLOAT16:
      return write(address, to_16_bits(value, dtype));
  }
}

}  // namespace pace
