// Moves batches of elements between the caller's arrays and the arithmetic type.
#pragma once

#include "core/space.h"

namespace pace::cpu {

constexpr int kBatch = 64;

// Calls visit(dtype) with a compile-time constant, so that the loop inside has no switch.
template <class Visit>
void with_constant(pace_dtype dtype, Visit visit) {
  if (dtype == PACE_FLOAT32) return visit(Known<PACE_FLOAT32>{});
  if (dtype == PACE_FLOAT64) return visit(Known<PACE_FLOAT64>{});
  if (dtype == PACE_FLOAT16) return visit(Known<PACE_FLOAT16>{});
  visit(Known<PACE_BFLOAT16>{});
}

// Calls visit(e, address) for elements [first, first + count) of an operand.
template <class Visit>
void walk(const Space& space, const Operand& operand, int64_t first, int count, Visit visit) {
  for (int e = 0; e < count;) {
    Place place = space.place(operand, first + e);
    const int end = e + int(smaller<int64_t>(place.left_in_row, count - e));
    for (int k = 0; e < end; ++e, ++k) visit(e, place.address + k * operand.strides[0]);
  }
}

// Lanes past `count` get zero.
template <class T, int N>
void load_batch(const Elements& part, const Operand& operand, int64_t first, int count,
                T (&values)[N]) {
  with_constant(part.dtype, [&](auto dtype) {
    constexpr int kSize = size_of(dtype);
    char staged[N * kSize];
    const char* source = staged;
    if (operand.dense && count == N) {
      source = operand.data + first * kSize;
    } else {
      memset(staged, 0, sizeof staged);
      walk(part.space, operand, first, count,
           [&](int e, const char* address) { memcpy(staged + e * kSize, address, kSize); });
    }
    PACE_EACH(e, N) values[e] = load<T>(source + e * kSize, dtype);
  });
}

template <class T, int N>
void store_batch(const Elements& part, int64_t first, int count, const T (&values)[N]) {
  with_constant(part.dtype, [&](auto dtype) {
    constexpr int kSize = size_of(dtype);
    char staged[N * kSize];
    const bool direct = part.out.dense && count == N;
    char* target = direct ? part.out.data + first * kSize : staged;
    PACE_EACH(e, N) store(target + e * kSize, dtype, values[e]);
    if (direct) return;
    walk(part.space, part.out, first, count,
         [&](int e, char* address) { memcpy(address, staged + e * kSize, kSize); });
  });
}

}  // namespace pace::cpu
