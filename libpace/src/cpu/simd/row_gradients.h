// The gradients of softmax and the norms, for a few rows at a time. Each row runs along the lanes,
// and the rows' sums go through their table as one batch.
#pragma once

#include "cpu/simd/rows.h"

namespace pace::cpu {
namespace {

// Calls add(sums, column) for each column, the padding's included. Every lane has sums of its own,
// which move to float64 after each span.
template <class T, int K, class Add>
PACE_INLINE void sum_columns(int64_t width, T (&sums)[K], Add add) {
  double totals[K] = {};
  for (int64_t begin = 0; begin < width; begin += kLongestSpan) {
    alignas(kVectorBytes) Batch<T> lanes[K] = {};
    for (int64_t first = begin; first < smaller(begin + kLongestSpan, width); first += kBatch) {
      _Pragma("GCC ivdep") PACE_EACH(e, kBatch) {
        T own[K];
        PACE_EACH_UNROLLED(k, K) own[k] = lanes[k][e];
        add(own, first + e);
        PACE_EACH_UNROLLED(k, K) lanes[k][e] = own[k];
      }
    }
    PACE_EACH(k, K) totals[k] += merge_halves<Sum<T>, kBatch>(lanes[k]);
  }
  PACE_EACH(k, K) sums[k] = T(totals[k]);
}

// Fills the last batch with a value that adds nothing to the sums. A grad's padding is 0 already.
template <class T>
PACE_INLINE void pad_row(T* row, int64_t width, T padding) {
  for (int64_t c = width; c < round_up<int64_t>(width, kBatch); ++c) row[c] = padding;
}

template <class T>
PACE_STAGE void scale_with_slope(const RowTask<T>& task, const Batch<T>& x, Batch<T>& y,
                                 Batch<T>& slope) {
  evaluate_scaled_with_slope(BatchTable<T>(*task.scale), !task.exp, x, y, slope);
}

// Writes a padded row's weights and their slopes.
template <int N, class T, class Table>
PACE_STAGE void weigh_with_slopes(const Table& table, T greatest, int64_t padded, const T* x,
                                  T* weights, T* slopes) {
  const SoftmaxExp<Table, T> exp(table);
  for (int64_t first = 0; first < padded; first += N) {
    alignas(kVectorBytes) T weight[N], slope[N];
    copy_batch<T, N>(x + first, weight);
    exp.with_slopes(greatest, weight, slope);
    copy_batch<T, N>(weight, weights + first);
    copy_batch<T, N>(slope, slopes + first);
  }
}

template <class T>
void softmax_backward(const RowTask<T>& task, const GradientRow<T>* rows, int count) {
  using Gradient = SoftmaxGradient<T>;
  const int64_t width = task.width, padded = round_up<int64_t>(width, kBatch);
  typename Gradient::Sums sums[kBatch];
  alignas(kVectorBytes) Batch<T> greatest, totals, scale, scale_slope;
  PACE_EACH(e, kBatch) totals[e] = 1;
  for (int r = 0; r < count; ++r) {
    const GradientRow<T> row = rows[r];
    pad_row(row.x, width, -kInfinity<T>);
    alignas(kVectorBytes) Batch<T> lanes;
    copy_batch<T>(row.x, lanes);
    for (int64_t first = kBatch; first < padded; first += kBatch)
      PACE_EACH(e, kBatch) lanes[e] = larger(lanes[e], row.x[first + e]);
    const T top = greatest[r] = merge_halves<Greatest<T>, kBatch>(lanes);
    const auto small = [&](auto table) {
      table.switches.mode = Mode::kExp;
      weigh_with_slopes<kGroup<T>>(table, top, padded, row.x, row.weights, row.slopes);
    };
    if (task.exp->switches.mode != Mode::kExp || !with_small_table<2, 1>(*task.exp, small)) {
      weigh_with_slopes<kBatch>(BatchTable<T>(*task.exp), top, padded, row.x, row.weights,
                                row.slopes);
    }
    sum_columns(width, sums[r], [&](auto& own, int64_t c) {
      Gradient::add(own, row.weights[c], row.slopes[c], row.grad[c]);
    });
    typename Ieee<T>::Int ties = 0;
    for (int64_t c = 0; c < padded; ++c) ties += row.x[c] == top;
    sums[r][Gradient::kTies] = T(ties);
    totals[r] = sums[r][Gradient::kWeights];
  }
  scale_with_slope(task, totals, scale, scale_slope);
  for (int r = 0; r < count; ++r) {
    const GradientRow<T> row = rows[r];
    const Gradient gradient(sums[r], scale[r], scale_slope[r]);
    const T top = greatest[r];
    _Pragma("GCC ivdep") for (int64_t c = 0; c < padded; ++c) {
      row.grad[c] = gradient(row.slopes[c], row.grad[c], row.x[c] == top);
    }
  }
}

template <class T>
void norm_backward(const RowTask<T>& task, const GradientRow<T>* rows, int count,
                   double* weight_sums, double* bias_sums) {
  using Gradient = NormGradient<T>;
  const int64_t width = task.width, padded = round_up<int64_t>(width, kBatch);
  const T per_column = 1 / T(width), *weight = task.weight;
  typename Gradient::Sums sums[kBatch];
  alignas(kVectorBytes) Batch<T> variances, scale, scale_slope;
  PACE_EACH(e, kBatch) variances[e] = 1;
  for (int r = 0; r < count; ++r) {
    const GradientRow<T> row = rows[r];
    const T pivot = task.norm.centred ? row.x[0] : T(0);
    T sum[1] = {0};
    pad_row(row.x, width, pivot);
    if (task.norm.centred)
      sum_columns(width, sum, [&](auto& own, int64_t c) { own[0] += row.x[c] - pivot; });
    // From here on, x holds the deviations.
    const Deviation<T> deviation{pivot, sum[0] * per_column};
    if (task.norm.centred) {
      for (int64_t c = 0; c < padded; ++c) row.x[c] = deviation(row.x[c]);
      pad_row(row.x, width, T(0));
    }
    sum_columns(width, sums[r], [&](auto& own, int64_t c) {
      Gradient::add(own, row.x[c], row.grad[c] * weight[c]);
    });
    variances[r] = Gradient::rsqrt_input(sums[r], per_column, task.norm);
  }
  scale_with_slope(task, variances, scale, scale_slope);
  for (int r = 0; r < count; ++r) {
    const GradientRow<T> row = rows[r];
    const Gradient gradient(sums[r], per_column, task.norm, scale[r], scale_slope[r]);
    if (weight_sums) {
      for (int64_t c = 0; c < width; ++c)
        weight_sums[c] += row.grad[c] * gradient.normalized(row.x[c]);
    }
    if (bias_sums)
      for (int64_t c = 0; c < width; ++c) bias_sums[c] += row.grad[c];
    _Pragma("GCC ivdep") for (int64_t c = 0; c < padded; ++c) {
      row.grad[c] = gradient(row.x[c], row.grad[c] * weight[c]);
    }
  }
}

}  // namespace
}  // namespace pace::cpu
