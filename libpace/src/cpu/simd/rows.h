// What the two Row types share. They add in the same order, so a row's bits do not depend on which
// of them it gets.
#pragma once

#include "cpu/simd/elementwise.h"

namespace pace::cpu {
namespace {

// A fold deals the columns out to kBatch totals, which are then merged in halves. The columns
// after the last whole batch go to the last totals. Spans longer than this are split first, which
// bounds the rounding error of a very long sum.
constexpr int64_t kLongestSpan = 256 * kBatch;

// Merges the second half of the totals into the first, until one is left.
template <class Op, int kCount, class T>
PACE_INLINE T merge_halves(const T* totals) {
  if constexpr (kCount == 1) {
    return totals[0];
  } else {
    T merged[kCount / 2];
    _Pragma("GCC unroll 1") PACE_EACH(e, kCount / 2) {
      merged[e] = Op::merge(totals[e], totals[e + kCount / 2]);
    }
    return merge_halves<Op, kCount / 2>(merged);
  }
}

template <class Row, class Op>
PACE_STAGE auto fold_columns(const Row& row, const Op& op, int64_t begin, int64_t end) {
  if (end - begin <= kLongestSpan) return row.fold_span(op, begin, end);
  const int64_t middle = begin + round_up((end - begin) / 2, kLongestSpan);
  return Op::merge(fold_columns(row, op, begin, middle), fold_columns(row, op, middle, end));
}

template <class T, int N = kBatch>
PACE_INLINE void prefetch(const Upcoming& upcoming, int64_t first) {
  prefetch<T, N>(upcoming.x, first * upcoming.size);
  prefetch<T, N>(upcoming.out, first * upcoming.size);
}

// Whole batches of softmax's input, and where their weights go, which may be the same place.
template <class T>
struct Stretch {
  const T* values;
  T* weights;
  int64_t count;
  Upcoming upcoming;
};

template <int N, class T, class Table>
PACE_INLINE void weigh_with(const Table& table, const Batch<T>& greatest, Stretch<T> stretch) {
  const SoftmaxExp<Table, T> exp(table);
  for (int64_t first = 0; first < stretch.count; first += N) {
    alignas(kVectorBytes) T values[N];
    prefetch<T, N>(stretch.upcoming, first);
    PACE_EACH(e, N) values[e] = stretch.values[first + e] - greatest[first % kBatch + e];
    exp(T(0), values);
    copy_batch<T, N>(values, stretch.weights + first);
  }
}

template <class T, class Table>
PACE_STAGE void weigh_small(Table table, const Batch<T>& greatest, const Stretch<T>& stretch) {
  table.switches.mode = Mode::kExp;
  table.switches.arithmetic = PACE_ARITHMETIC_WIDE;
  weigh_with<kGroup<T>>(table, greatest, stretch);
}

// `greatest` holds a value for each place in a batch.
template <class T>
PACE_STAGE void weigh(const CpuTable<T>& exp, const Batch<T>& greatest, const Stretch<T>& stretch) {
  const auto small = [&](auto table) { weigh_small(table, greatest, stretch); };
  if (exp.switches.mode == Mode::kExp && with_small_table<2, 1>(exp, small)) return;
  weigh_with<kBatch>(BatchTable<T>(exp), greatest, stretch);
}

template <class T>
PACE_INLINE T factor_of(const CpuTable<T>& exp) {
  return SoftmaxExp<BatchTable<T>, T>(BatchTable<T>(exp)).factor();
}

// The reciprocal, or the rsqrt if `root`, of a batch of sums or variances.
template <class T>
PACE_STAGE void scale_batch(const CpuTable<T>& table, bool root, const Batch<T>& x, Batch<T>& y) {
  // The usual table takes any input as it is, and short rows would notice the search for others.
  if (table.switches.mode >= Mode::kExp && table.switches.is_wide())
    return evaluate_batches(table, x, kBatch, y);
  ScaledInputs<T, kBatch> inputs(BatchTable<T>(table), root, x);
  if (table.format != kDtypeOf<T> && table.order > 0) round_batch(table.format, inputs.values);
  evaluate_batches(table, inputs.values, kBatch, y);
  inputs.scale_back(table.order, y);
}

// The run's dtype is T.
template <class T>
void evaluate_run_in_role(const CpuTable<T>& table, pace_role role, const Run& run) {
  alignas(kVectorBytes) const Batch<T> zeros = {};
  for (int64_t first = 0; first < run.count; first += kBatch) {
    const int64_t at = first * sizeof(T);
    alignas(kVectorBytes) Batch<T> x, y;
    prefetch<T>(run.x + at, kAhead);
    copy_batch<T>(run.x + at, x);
    const auto exp = [&](T, Batch<T>& values) {
      weigh(table, zeros, {values, values, kBatch, {run.x, run.out, 0}});
    };
    if (role == PACE_ROLE_EXP) {
      evaluate_exp_role(exp, factor_of(table), x, y);
    } else {
      scale_batch(table, role == PACE_ROLE_RSQRT, x, y);
    }
    gate_and_store(run, table.order, at, y);
  }
}

}  // namespace
}  // namespace pace::cpu
