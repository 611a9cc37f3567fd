// Writes a plan. Host and device run the same steps, sharing each among their threads.
#pragma once

#include "core/plan.h"

namespace pace {

// The bucket map is chosen among a few candidates, by how evenly each spreads a sample of the
// thresholds. The choice affects speed alone.
constexpr int kMapCandidates = 8;
constexpr int kMapSamples = 32;  // intervals

template <class T>
PACE_HD BucketMap<T> candidate_map(const pace_table& table, int buckets, int candidate) {
  const int count = int(table.pieces) - 1;
  BucketMap<T> map{0, 0, 0, 0, buckets - 1};
  if (count < 2) return map;
  const auto at = [&](int index) { return threshold_at<T>(table, clamp(index, 0, count - 1)); };
  int trimmed = 0;
  if (candidate < 4) {
    // Even buckets, perhaps leaving a few far-off thresholds to the end buckets.
    trimmed = smaller(candidate < 3 ? candidate : count / 16, (count - 2) / 2);
    map.centre = at(trimmed);
  } else if (candidate < 7) {
    // Logarithmic around the first, the middle or the last threshold.
    const int centre = (candidate - 4) * (count - 1) / 2;
    map.centre = at(centre);
    map.knee = at(centre + 2) - at(centre - 2);
  } else {
    // Logarithmic around zero.
    const int negative = count_leading(count, [&](int index) { return at(index) < 0; });
    map.knee = smaller(magnitude(at(negative + 1)), magnitude(at(negative - 2)));
  }
  if (!(map.knee < kInfinity<T>)) map.knee = 0;
  if (is_infinite(map.centre)) map.centre = 0;
  const float low = map.position(at(trimmed)), high = map.position(at(count - 1 - trimmed));
  const float scale = 1 / (high - low);
  if (scale > 0 && scale < kInfinity<float>) {
    map.scale = scale;
    map.offset = -low * scale;
  }
  return map;
}

// Roughly the probes that one sample interval's pieces need.
template <class T>
PACE_HD float crowding(const pace_table& table, const BucketMap<T>& map, int sample) {
  const int gaps = larger(int(table.pieces) - 2, 0);
  const int from = gaps * sample / kMapSamples, to = gaps * (sample + 1) / kMapSamples;
  if (from == to) return 0;
  const int buckets =
      map.bucket(threshold_at<T>(table, to)) - map.bucket(threshold_at<T>(table, from));
  const float pieces = float(to - from);
  const float logarithm_surcharge = map.knee > 0 ? 1.25f : 1.0f;
  return pieces * sqrtf(pieces / (float(larger(buckets, 0)) + 0.25f)) * logarithm_surcharge;
}

template <class T>
struct MapContest {
  BucketMap<T> maps[kMapCandidates];
  float crowding[kMapCandidates][kMapSamples];
  float total[kMapCandidates];
};

// `team.each(n, f)` calls f(0) to f(n - 1) in any order, and returns once all have run.
template <class T, class Team>
PACE_HD BucketMap<T> choose_map(const pace_table& table, int buckets, Team team,
                                MapContest<T>& contest) {
  team.each(kMapCandidates, [&](int c) { contest.maps[c] = candidate_map<T>(table, buckets, c); });
  team.each(kMapCandidates * kMapSamples, [&](int i) {
    const int c = i / kMapSamples, sample = i % kMapSamples;
    contest.crowding[c][sample] = crowding(table, contest.maps[c], sample);
  });
  team.each(kMapCandidates, [&](int c) {
    float total = 0;
    for (const float part : contest.crowding[c]) total += part;
    contest.total[c] = total;
  });
  int best = 0;
  for (int c = 1; c < kMapCandidates; ++c) {
    if (contest.total[c] < contest.total[best]) best = c;
  }
  return contest.maps[best];
}

// The entry of a bucket that holds thresholds [first, end). It stays in bounds on bad points too.
PACE_HD BucketEntry entry_for(const PlanLayout& layout, int first, int end) {
  const int probes = bit_width(larger(end - first, 0));
  return BucketEntry::of(smaller(first, layout.thresholds - (1 << probes)), probes);
}

// Writes all but the header, the bucket entries and the answers.
template <class T, class Team>
PACE_HD void convert_table(const pace_table& table, const PlanLayout& layout, char* plan,
                           Team team) {
  T* thresholds = reinterpret_cast<T*>(plan + layout.thresholds_offset);
  T* origins = reinterpret_cast<T*>(plan + layout.origins_offset);
  auto* words = reinterpret_cast<Word<T>*>(plan + layout.words_offset);
  const int words_per_piece = Word<T>::count_for(layout.degree);
  team.each(layout.thresholds, [&](int i) {
    thresholds[i] = i < layout.pieces - 1 ? threshold_at<T>(table, i) : kNan<T>;
    if (i < layout.pieces) origins[i] = table.origins ? origin_of<T>(table, i) : T(0);
  });
  team.each(layout.rows() * words_per_piece, [&](int i) {
    const int row = i / words_per_piece;
    words[i] = word_of<T>(table, 0, row % layout.pieces, i % words_per_piece, row / layout.pieces);
  });
}

}  // namespace pace
