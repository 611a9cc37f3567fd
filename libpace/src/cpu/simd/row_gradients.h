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
  constexpr int64_t kSpan = 256 * kSumLanes;
  double totals[K] = {};
  for (int64_t begin = 0; begin < width; begin += kSpan) {
    alignas(kVectorBytes) T lanes[K][kSumLanes] = {};
    for (int64_t first = begin; first < smaller(begin + kSpan, width); first += kSumLanes) {
      _Pragma("GCC ivdep") _Pragma("GCC unroll 1") PACE_EACH(e, kSumLanes) {
        T own[K];
        PACE_EACH_UNROLLED(k, K) own[k] = lanes[k][e];
        add(own, first + e);
        PACE_EACH_UNROLLED(k, K) lanes[k][e] = own[k];
      }
    }
    PACE_EACH_UNROLLED(k, K) totals[k] += merge_halves<Sum<T>, kSumLanes>(lanes[k]);
  }
  PACE_EACH(k, K) sums[k] = T(totals[k]);
}

// Pads a row with a value that adds nothing to the sums. A grad's padding is 0 already.
template <class T>
PACE_INLINE void pad_row(T* row, int64_t width, T padding) {
  const int used = int((width - 1) % kSumLanes) + 1;
  T* const last = row + width - used;
  _Pragma("GCC unroll 1") PACE_EACH(e, kSumLanes) last[e] = e < used ? last[e] : padding;
}

template <class T>
PACE_STAGE void scale_with_slope(const RowTask<T>& task, const Batch<T>& x, Batch<T>& y,
                                 Batch<T>& slope) {
  evaluate_scaled_with_slope(BatchTable<T>(*task.scale), !task.exp, x, y, slope);
}

// Writes the weights and their slopes, for rows from which their greatest has been subtracted.
template <int N, class T, class Table>
PACE_STAGE void weigh_with_slopes(const Table& table, const GradientRows<T> rows) {
  const SoftmaxExp<Table, T> exp(table);
  for (int64_t first = 0; first < rows.count * rows.padded; first += N) {
    alignas(kVectorBytes) T weight[N], slope[N];
    copy_batch<T, N>(rows.x + first, weight);
    exp.with_slopes(T(0), weight, slope);
    copy_batch<T, N>(weight, rows.weights + first);
    copy_batch<T, N>(slope, rows.slopes + first);
  }
}

template <class T>
PACE_INLINE void subtract_greatest(T* row, int64_t padded) {
  alignas(kVectorBytes) T lanes[kSumLanes];
  copy_batch<T, kSumLanes>(row, lanes);
  for (int64_t first = kSumLanes; first < padded; first += kSumLanes)
    _Pragma("GCC unroll 1") PACE_EACH(e, kSumLanes) lanes[e] = larger(lanes[e], row[first + e]);
  const T greatest = merge_halves<Greatest<T>, kSumLanes>(lanes);
  for (int64_t c = 0; c < padded; ++c) row[c] -= greatest;
}

template <class T>
void softmax_backward(const RowTask<T>& task, const GradientRows<T>& given) {
  using Gradient = SoftmaxGradient<T>;
  const GradientRows<T> rows = given;
  PACE_EACH(r, rows.count) pad_row(rows.x + r * rows.padded, task.width, -kInfinity<T>);
  PACE_EACH(r, rows.count) subtract_greatest(rows.x + r * rows.padded, rows.padded);
  const auto small = [&](auto table) {
    table.switches.mode = Mode::kExp;
    weigh_with_slopes<kGroup<T>>(table, rows);
  };
  if (task.exp->switches.mode != Mode::kExp || !with_small_table<2, 1>(*task.exp, small))
    weigh_with_slopes<kBatch>(BatchTable<T>(*task.exp), rows);

  typename Gradient::Sums sums[kBatch];
  alignas(kVectorBytes) Batch<T> totals, scale, scale_slope;
  PACE_EACH(e, kBatch) totals[e] = 1;
  PACE_EACH(r, rows.count) {
    const int64_t row = r * rows.padded;
    sum_columns(task.width, sums[r], [&](auto& own, int64_t c) {
      Gradient::add(own, rows.weights[row + c], rows.slopes[row + c], rows.grad[row + c]);
      own[Gradient::kTies] += rows.x[row + c] == 0 ? T(1) : T(0);
    });
    totals[r] = sums[r][Gradient::kWeights];
  }
  scale_with_slope(task, totals, scale, scale_slope);
  PACE_EACH(r, rows.count) {
    const Gradient gradient(sums[r], scale[r], scale_slope[r]);
    _Pragma("GCC ivdep") for (int64_t i = r * rows.padded; i < (r + 1) * rows.padded; ++i) {
      rows.grad[i] = gradient(rows.slopes[i], rows.grad[i], rows.x[i] == 0);
    }
  }
}

template <class T>
void norm_backward(const RowTask<T>& task, const GradientRows<T>& rows, double* weight_sums,
                   double* bias_sums) {
  using Gradient = NormGradient<T>;
  const int64_t width = task.width, padded = rows.padded;
  const T per_column = 1 / T(width), *weight = task.weight;
  typename Gradient::Sums sums[kBatch];
  alignas(kVectorBytes) Batch<T> variances, scale, scale_slope;
  PACE_EACH(e, kBatch) variances[e] = 1;
  PACE_EACH(r, rows.count) {
    T *const x = rows.x + r * padded, *const grad = rows.grad + r * padded;
    if (task.norm.centred) {
      const T pivot = x[0];
      T sum[1];
      pad_row(x, width, pivot);
      sum_columns(width, sum, [&](auto& own, int64_t c) { own[0] += x[c] - pivot; });
      // From here on, x holds the deviations.
      const Deviation<T> deviation{pivot, sum[0] * per_column};
      for (int64_t c = 0; c < padded; ++c) x[c] = deviation(x[c]);
      pad_row(x, width, T(0));
    }
    sum_columns(width, sums[r],
                [&](auto& own, int64_t c) { Gradient::add(own, x[c], grad[c] * weight[c]); });
    variances[r] = Gradient::rsqrt_input(sums[r], per_column, task.norm);
  }
  scale_with_slope(task, variances, scale, scale_slope);
  PACE_EACH(r, rows.count) {
    T *const x = rows.x + r * padded, *const grad = rows.grad + r * padded;
    const Gradient gradient(sums[r], per_column, task.norm, scale[r], scale_slope[r]);
    if (weight_sums)
      for (int64_t c = 0; c < width; ++c) weight_sums[c] += grad[c] * gradient.normalized(x[c]);
    if (bias_sums)
      for (int64_t c = 0; c < width; ++c) bias_sums[c] += grad[c];
    _Pragma("GCC ivdep") for (int64_t c = 0; c < padded; ++c) {
      grad[c] = gradient(x[c], grad[c] * weight[c]);
    }
  }
}

}  // namespace
}  // namespace pace::cpu
