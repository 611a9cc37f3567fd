// Softmax's exp from a plan's ExpGrid in shared memory. It is called as SoftmaxExp is.
#pragma once

#include "cuda/staging.cuh"

namespace pace::cuda {

class GridExp {
 public:
  // All threads of the block call this, then finish_staging(), then the constructor.
  PACE_DEVICE static void stage(const PlanRef<float>& plan, char* shared) {
    const ExpGrid grid = plan.layout.exp_grid;
    const char* source = plan.bytes + plan.layout.exp_grid_offset;
    stage_bytes(shared, source, grid.words_offset());
    PACE_NO_UNROLL
    for (int i = threadIdx.x; i < 2 * grid.buckets * kMostWordCopies; i += blockDim.x) {
      start_copy(shared + grid.words_offset() + 16 * i,
                 source + grid.words_offset() + 16 * (i / kMostWordCopies));
    }
  }

  PACE_DEVICE GridExp(const PlanRef<float>& plan, const ExpGrid::Map& map, const char* shared)
      : map_(map),
        crowded_(reinterpret_cast<const ExpGrid::Header*>(shared)->crowded),
        thresholds_(shared + sizeof(ExpGrid::Header)),
        own_words_(kept(shared + plan.layout.exp_grid.words_offset() +
                        16 * (threadIdx.x % kMostWordCopies))) {}

  PACE_DEVICE float factor() const { return power_of_two<float>(-kExpLift<float>); }

  template <int N>
  PACE_DEVICE void operator()(float greatest, float (&values)[N]) const {
    locate(greatest, values, [&](int e, float t, const float (&c)[4], float power) {
      values[e] = fused(fused(fused(c[0], t, c[1]), t, c[2]), t, c[3]) * power;
    });
  }

  template <int N>
  PACE_DEVICE void with_slopes(float greatest, float (&values)[N], float (&slopes)[N]) const {
    locate(greatest, values, [&](int e, float t, const float (&c)[4], float power) {
      const float linear = fused(c[0], t, c[1]), quadratic = fused(linear, t, c[2]);
      values[e] = fused(quadratic, t, c[3]) * (power * factor());
      slopes[e] = fused(fused(c[0], t, linear), t, quadratic) * (power * factor());
    });
  }

 private:
  static constexpr int kSideBytes = 16 * kMostWordCopies;

  // Here the weight vanishes once it is multiplied by factor(), so no cutoff is needed.
  static constexpr float kVanishing = -128;

  PACE_DEVICE float threshold(int offset) const {
    return *reinterpret_cast<const float*>(thresholds_ + offset);
  }

  // Calls visit(e, reduced argument, coefficients, power of two) for each element.
  template <int N, class Visit>
  PACE_DEVICE void locate(float greatest, const float (&x)[N], Visit visit) const {
    Reduced<float> reduced[N];
    const char* word[N];
    PACE_EACH(e, N) reduced[e] = reduce_exp(at_least(x[e] - greatest, kVanishing));
    if (!crowded_) {
      PACE_EACH(e, N) {
        const int offset = map_(reduced[e].argument);
        const bool above = threshold(offset) <= reduced[e].argument;
        word[e] = (above ? own_words_ + kSideBytes : own_words_) + offset * (kSideBytes / 2);
      }
    } else {
      int offset[N] = {};
      PACE_NO_UNROLL
      for (int step = (map_.mask + 4) / 4; step >= 4; step /= 2) {
        PACE_EACH(e, N)
        offset[e] += threshold(offset[e] + step - 4) <= reduced[e].argument ? step : 0;
      }
      PACE_EACH(e, N) word[e] = own_words_ + offset[e] * (kSideBytes / 4);
    }
    PACE_EACH(e, N) {
      const Word<float> found = *reinterpret_cast<const Word<float>*>(word[e]);
      visit(e, reduced[e].argument, found.slot,
            power_of_two<float>(reduced[e].exponent + kExpLift<float>));
    }
  }

  const ExpGrid::Map& map_;
  bool crowded_;
  const char *thresholds_, *own_words_;
};

}  // namespace pace::cuda
