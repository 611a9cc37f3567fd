// The elements that an elementwise call visits, and where each operand keeps them.
#pragma once

#include "core/dtype.h"

namespace pace {

// Division by a fixed number as a multiplication; exact for dividends below 2^63.
struct Divider {
  int64_t divisor;
  uint64_t multiplier;
  int shift;

  static Divider by(int64_t divisor) {
    const int shift = divisor > 1 ? 64 - __builtin_clzll(divisor - 1) : 0;
    const __uint128_t excess = (__uint128_t{1} << shift) - divisor;
    return {divisor, uint64_t((excess << 64) / divisor) + 1, shift};
  }

  PACE_HD int64_t divide(int64_t dividend) const {
#ifdef __CUDA_ARCH__
    const uint64_t high = __umul64hi(dividend, multiplier);
#else
    const uint64_t high = uint64_t(__uint128_t(uint64_t(dividend)) * multiplier >> 64);
#endif
    return int64_t((high + dividend) >> shift);
  }
};

// More dimensions than these, after merging, are looped over on the host.
constexpr int kSpaceDims = 6;

struct Operand {
  char* data;                   // null if the call has no such operand
  int64_t strides[kSpaceDims];  // bytes; the innermost dimension is first
  bool dense;                   // element i is at data + i * the element's size
};

// An element, and how many there are from it to the end of its row (the innermost dimension) and
// of its plane (the innermost two).
struct Place {
  char* address;
  int64_t left_in_row, left_in_plane;
};

struct Space {
  int64_t count;
  int ndim;
  Divider sizes[kSpaceDims];

  PACE_HD int64_t width() const { return sizes[0].divisor; }

  PACE_HD Place place(const Operand& operand, int64_t index) const {
    if (ndim == 1) return {operand.data + index * operand.strides[0], count - index, count - index};
    int64_t outer = sizes[0].divide(index);
    const int64_t column = index - outer * width();
    Place place{operand.data + column * operand.strides[0], width() - column, count - index};
    PACE_NO_UNROLL
    for (int d = 1; d < ndim - 1; ++d) {
      const int64_t next = sizes[d].divide(outer), inner = outer - next * sizes[d].divisor;
      if (d == 1) place.left_in_plane = (sizes[1].divisor - inner) * width() - column;
      place.address += inner * operand.strides[d];
      outer = next;
    }
    place.address += outer * operand.strides[ndim - 1];
    return place;
  }

  PACE_HD char* address(const Operand& operand, int64_t index) const {
    return place(operand, index).address;
  }
};

// The arrays of a call. Going backward, `grad` is the result's gradient and `out` is x's.
struct Elements {
  Space space;
  pace_dtype dtype;
  Operand x, gate, out, grad, grad_gate;
};

PACE_HD void copy_element(const Elements& part, int64_t index) {
  memcpy(part.space.address(part.out, index), part.space.address(part.x, index),
         size_of(part.dtype));
}

}  // namespace pace
