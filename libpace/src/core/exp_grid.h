// A second index in the plan of a range-reduced exp that has few pieces, of degree 3 at most.
// Softmax on a GPU is limited by instructions, and this one's lookup takes half as many.
//
// The reduced argument falls into one of a few even buckets. A bucket has one threshold, and a word
// of coefficients for each side of it.
#pragma once

#include "core/horner.h"

namespace pace {

// The bytes: header | a threshold for each bucket | two words for each bucket.
struct ExpGrid {
  // If a bucket would need two thresholds, the grid lists the table's own thresholds and pieces.
  struct alignas(16) Header {
    int32_t crowded;
  };

  int buckets;  // a power of two, or 0 if the table has no grid

  template <class T>
  PACE_HD static ExpGrid of(const pace_table& table) {
    const bool suits = sizeof(T) == 4 && table.reduction == PACE_REDUCE_EXP &&
                       table.degree < Word<float>::kSlots && table.pieces <= 64;
    return {suits ? larger(2 << bit_width(uint32_t(table.pieces - 1)), 16) : 0};
  }

  PACE_HD int words_offset() const { return sizeof(Header) + buckets * sizeof(float); }
  PACE_HD int bytes() const { return buckets ? words_offset() + 2 * buckets * 16 : 0; }

  // Sends a reduced argument to 4 * its bucket: the offset of its threshold in bytes. It is
  // monotone up to kReach, and stays in bounds whatever the argument.
  static constexpr float kReach = 0.3467f;  // a little over ln 2 / 2
  struct Map {
    float scale, offset;
    int mask;

    PACE_HD int operator()(float t) const { return bits_of(fused(t, scale, offset)) & mask; }
  };
  PACE_HD Map map() const {
    return {(2 * buckets - 0.75f) * (1 / kReach), 0x1p23f + 2 * buckets, 4 * (buckets - 1)};
  }
};

}  // namespace pace
