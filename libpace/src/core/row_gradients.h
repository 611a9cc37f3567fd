// The gradients of sum(grad * y) for softmax and the norms: those of the approximation itself.
// Each takes a few sums over the row, and then gives a formula for every element.
#pragma once

#include "core/rows.h"

namespace pace {

// y = weight * scale, where weight = exp(x - max) and scale = reciprocal(sum of the weights).
// An approximate exp does not cancel the maximum, so that has a gradient too, which ties share.
template <class T>
class SoftmaxGradient {
 public:
  enum { kWeights, kGradWeights, kSlopes, kGradSlopes, kTies, kSums };
  using Sums = T[kSums];

  // `slope` is the weight's derivative. The caller counts the ties, the columns where x is
  // greatest.
  PACE_HD static void add(Sums& sums, T weight, T slope, T grad) {
    sums[kWeights] += weight;
    sums[kGradWeights] = fused(grad, weight, sums[kGradWeights]);
    sums[kSlopes] += slope;
    sums[kGradSlopes] = fused(grad, slope, sums[kGradSlopes]);
  }

  PACE_HD SoftmaxGradient(const Sums& sums, T scale, T scale_slope)
      : scale_(scale),
        of_sum_(sums[kGradWeights] * scale_slope),
        of_greatest_(-fused(scale, sums[kGradSlopes], of_sum_ * sums[kSlopes]) / sums[kTies]) {}

  PACE_HD T operator()(T slope, T grad, bool is_greatest) const {
    return fused(fused(grad, scale_, of_sum_), slope, is_greatest ? of_greatest_ : T(0));
  }

 private:
  T scale_, of_sum_, of_greatest_;
};

// y = deviation * scale, where scale = rsqrt(variance + eps). `grad` includes the norm's weight.
template <class T>
class NormGradient {
 public:
  enum { kSquares, kGrads, kGradDeviations, kSums };
  using Sums = T[kSums];

  PACE_HD static void add(Sums& sums, T deviation, T grad) {
    sums[kSquares] = fused(deviation, deviation, sums[kSquares]);
    sums[kGrads] += grad;
    sums[kGradDeviations] = fused(grad, deviation, sums[kGradDeviations]);
  }

  PACE_HD static T rsqrt_input(const Sums& sums, T per_column, const Norm& norm) {
    return sums[kSquares] * per_column + T(norm.eps);
  }

  PACE_HD NormGradient(const Sums& sums, T per_column, const Norm& norm, T scale, T scale_slope)
      : scale_(scale),
        of_mean_(norm.centred ? -sums[kGrads] * per_column * scale : T(0)),
        of_variance_(2 * sums[kGradDeviations] * per_column * scale_slope) {}

  PACE_HD T operator()(T deviation, T grad) const {
    return fused(deviation, of_variance_, fused(grad, scale_, of_mean_));
  }

  // The weight's gradient is the sum over the rows of this times the unweighted grad.
  PACE_HD T normalized(T deviation) const { return deviation * scale_; }

 private:
  T scale_, of_mean_, of_variance_;
};

// Where the gradients of a norm's weight and bias go. Either may be null.
struct NormGradients {
  Columns weight, bias;

  PACE_HD bool any() const { return weight.data || bias.data; }
};

}  // namespace pace
