// What a fitted exp is: range-reduced, of degree 3 at most, with a few nearly even pieces.
// Rearranged for that, its lookup takes half the instructions and meets no bank conflict, and
// those are what limit a softmax.
#pragma once

#include "core/plan.h"
#include "cuda/threads.cuh"

namespace pace::cuda {

// A Table type of core/evaluate.h. Its "pieces" are the two sides of each bucket's one threshold.
struct QuickExp {
  static constexpr bool kMayBeNarrow = false;
  static constexpr int kBuckets = kWarp, kCopies = 8;

  struct Storage {
    Word<float> words[2 * kBuckets][kCopies];
    float thresholds[kBuckets];
  };

  int degree = Word<float>::kSlots - 1, order = 0;
  Switches switches{Mode::kExp, false, false};
  const Bounds<float>* bounds;
  float scale, offset;
  const float* thresholds;
  int own_side;  // the offset of this lane's copy within a side
  const char* words;

  PACE_DEVICE QuickExp(const ArrangedTable<float>& table, const Storage& storage)
      : bounds(table.bounds),
        scale(table.map.scale),
        offset(fused(-table.map.centre, table.map.scale, table.map.offset)),
        thresholds(kept(storage.thresholds)),
        own_side(threadIdx.x % kCopies * sizeof(Word<float>)),
        words(kept(reinterpret_cast<const char*>(storage.words))) {}

  PACE_DEVICE int bucket(float key) const {
    return BucketMap<float>{0, 0, scale, offset, kBuckets - 1}.bucket_at(key);
  }

  // All threads of the block call this. False if the table is not of this kind.
  PACE_DEVICE static bool rearrange(const ArrangedTable<float>& table, int pieces,
                                    Storage& storage) {
    if (table.switches.mode != Mode::kExp || table.degree >= Word<float>::kSlots ||
        pieces > kBuckets)
      return false;
    const QuickExp quick(table, storage);
    bool crowded = false;
    for (int side = threadIdx.x; side < 2 * kBuckets; side += blockDim.x) {
      const int bucket = side / 2;
      const auto passed = [&](int i) { return quick.bucket(table.thresholds[i]) <= bucket; };
      const int first = count_leading(
          pieces - 1, [&](int i) { return quick.bucket(table.thresholds[i]) < bucket; });
      crowded |= first + 2 < pieces && passed(first + 1);
      // A threshold in a later bucket is above all of this one's keys, as is the closing NaN.
      if (side % 2 == 0) storage.thresholds[bucket] = table.thresholds[first];
      const Word<float> word = about_zero(table, smaller(first + side % 2, pieces - 1));
      PACE_EACH(copy, kCopies) storage.words[side][(copy + side) % kCopies] = word;
    }
    return !__syncthreads_or(crowded);
  }

  // A piece in powers of the reduced argument itself, which is small enough for that to be
  // harmless.
  PACE_DEVICE static Word<float> about_zero(const ArrangedTable<float>& table, int piece) {
    Slots<float, 1> slots;
    table.fetch({piece}, 0, slots);
    const double origin = table.origins[piece];
    double c[] = {slots[0][0], slots[1][0], slots[2][0], slots[3][0]};
    PACE_EACH(pass, 3) { PACE_EACH(k, 3 - pass) c[k + 1] = fused(-origin, c[k], c[k + 1]); }
    return {{float(c[0]), float(c[1]), float(c[2]), float(c[3])}};
  }

  // It gives the offset of the side's word in bytes.
  template <int N>
  PACE_DEVICE void find(const float (&key)[N], int (&piece)[N]) const {
    constexpr int kSideBytes = sizeof(Word<float>) * kCopies;
    PACE_EACH(e, N) {
      const int found = bucket(key[e]);
      piece[e] =
          found * 2 * kSideBytes + (thresholds[found] <= key[e] ? own_side + kSideBytes : own_side);
    }
  }

  template <int N>
  PACE_DEVICE void subtract_origins(const int (&)[N], float (&)[N]) const {}

  template <int N>
  PACE_DEVICE void fetch(const int (&piece)[N], int, Slots<float, N>& slots) const {
    PACE_EACH(e, N)
    put_word<float, N>(*reinterpret_cast<const Word<float>*>(words + piece[e]), e, slots);
  }
};

}  // namespace pace::cuda
