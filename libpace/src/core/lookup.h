// Finding the piece: it is the count of thresholds that are <= the key.
#pragma once

#include "core/ieee.h"

namespace pace {

// Rounding a point upward keeps `<=` exact. The hardware wants `<` with +0 above -0, which is `<=`
// once its non-negative points and its negative keys have each moved one float from zero.
template <class T>
PACE_HD T threshold_of(double point, bool hardware) {
  const T threshold = round_upward<T>(point);
  return hardware && bits_of(threshold) >= 0 ? step_outward(threshold) : threshold;
}

template <class T>
PACE_HD T hardware_key(T t) {
  return (bits_of(t) < 0) & (t > -kInfinity<T>) ? step_outward(t) : t;
}

// The count of leading indices in [0, size) for which `holds`.
template <class Predicate>
PACE_HD int count_leading(int size, Predicate holds) {
  int count = 0;
  PACE_NO_UNROLL
  for (int step = (1 << bit_width(size)) >> 1; step > 0; step >>= 1) {
    if (count + step <= size && holds(count + step - 1)) count += step;
  }
  return count;
}

PACE_HD int32_t leading_bits(float x) { return bits_of(x); }
PACE_HD int32_t leading_bits(double x) { return int32_t(bits_of(x) >> 32); }

// To [0, 1], with NaN going to 0.
PACE_HD float saturate(float x) {
#ifdef __CUDA_ARCH__
  return __saturatef(x);
#else
  return x > 0 ? smaller(x, 1.0f) : 0.0f;
#endif
}

// Sends keys to buckets. Whatever its fields, every step is monotone and the same on all back ends,
// so a threshold in an earlier bucket than a key is below it, and one in a later bucket above.
template <class T>
struct BucketMap {
  T centre;
  T knee;  // 0: even buckets. Else even within `knee` of the centre and logarithmic beyond
  float scale, offset;
  int last_bucket;

  PACE_HD float even_position(T key) const { return float(key - centre); }

  PACE_HD float logarithmic_position(T key) const {
    const T distance = key - centre;
    const int32_t steps =
        (leading_bits(magnitude(distance) + knee) & INT32_MAX) - leading_bits(knee);
    return with_sign(float(steps), bit_cast<float>(leading_bits(distance)));
  }

  PACE_HD float position(T key) const {
    return knee > 0 ? logarithmic_position(key) : even_position(key);
  }

  PACE_HD int bucket_at(float position) const {
    const float fraction = saturate(fused(position, scale, offset));
    // Both round fraction * last_bucket to the nearest integer. Subnormals are slow on a CPU.
#ifdef __CUDA_ARCH__
    return bits_of(fraction * bit_cast<float>(last_bucket));
#else
    return bits_of(fused(fraction, float(last_bucket), 0x1p23f)) - bits_of(0x1p23f);
#endif
  }

  PACE_HD int bucket(T key) const { return bucket_at(position(key)); }

  template <int N>
  PACE_HD void buckets(const T (&key)[N], int (&bucket)[N]) const {
    if (knee > 0) {
      PACE_EACH(e, N) bucket[e] = bucket_at(logarithmic_position(key[e]));
    } else {
      PACE_EACH(e, N) bucket[e] = bucket_at(even_position(key[e]));
    }
  }
};

// A bucket: its keys' pieces lie in [first, first + span], and span is 2^k - 1 for k probes.
// Packed as first | k << 24.
struct BucketEntry {
  uint32_t packed;

  PACE_HD static BucketEntry of(int first, int probes) { return {uint32_t(first | probes << 24)}; }
  PACE_HD int first() const { return packed & 0xffffff; }
  PACE_HD int probes() const { return packed >> 24; }
};

// One step of the bisection, for the keys whose buckets need at least this many.
template <class T, int N>
PACE_HD void probe(const T* thresholds, int probes, const BucketEntry (&entry)[N],
                   const T (&key)[N], int (&piece)[N]) {
  const int step = 1 << (probes - 1);
  const T* middle = thresholds + (step - 1);
  const uint32_t least = BucketEntry::of(0, probes).packed;
  PACE_EACH(e, N) {
#ifdef __CUDA_ARCH__
    // Lanes that sit a probe out cause no bank conflicts on a GPU.
    const T threshold = entry[e].packed >= least ? middle[piece[e]] : kNan<T>;
    piece[e] += threshold <= key[e] ? step : 0;
#else
    const int taking_part = -int(entry[e].packed >= least);  // a branch would be mispredicted
    piece[e] += step & taking_part & -int(middle[piece[e] & taking_part] <= key[e]);
#endif
  }
}

// Each key reads its bucket, then bisects only as deep as that bucket needs.
template <class T, class Entries, int N>
PACE_HD void search_buckets(const BucketMap<T>& map, Entries entries, const T* thresholds,
                            const T (&key)[N], int (&piece)[N]) {
  map.buckets(key, piece);
  BucketEntry entry[N], deepest{0};
  PACE_EACH(e, N) {
    entry[e].packed = entries[piece[e]].packed;
    piece[e] = entry[e].first();
    deepest.packed = larger(deepest.packed, entry[e].packed);
  }
  PACE_NO_UNROLL
  for (int probes = deepest.probes(); probes > 1; --probes)
    probe(thresholds, probes, entry, key, piece);
  probe(thresholds, 1, entry, key, piece);
}

}  // namespace pace
