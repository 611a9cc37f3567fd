// Evaluation and gradients of a table with columns.
#pragma once

#include "core/columns.h"
#include "cpu/simd/batch_table.h"

namespace pace::cpu {
namespace {

template <class T>
PACE_INLINE BatchTable<T> without_hardware(const CpuTable<T>& source) {
  BatchTable<T> table(source);
  table.format = kDtypeOf<T>;
  rule_out_hardware(table.switches);
  return table;
}

template <class T>
void process_columns(const CpuTable<T>& source, const ColumnRun<T>& run) {
  const BatchTable<T> table = without_hardware(source);
  const int sums_per_row = SumsLayout<T>::under(table).sums_per_piece();
  alignas(kVectorBytes) Batch<T> x, t;
  alignas(kVectorBytes) Batch<int> piece, row;
  for (int first = 0; first < run.batches * kBatch; first += kBatch) {
    if (first == 0 || !run.shares_x) {
      PACE_EACH(e, kBatch) x[e] = run.x[first + e];
      locate(table, x, piece, t);
    }
    rows_of(piece, 1, batch_at(run.first_rows + first), row);
    Batch<T>& y = batch_at(run.y + first);
    if (!run.sums) {
      evaluate_located(table, x, row, t, y);
      if (run.gate) apply_gate(run.dtype, table.order, batch_at(run.gate + first), y);
      continue;
    }
    const int count = smaller(kBatch, run.shares_x ? run.count : run.count - first);
    const auto add = [&](int index, const Batch<int>&, const Slots<T, kBatch>& terms) {
      for (int e = 0; e < count; ++e) {
        double* sums = run.sums + int64_t(row[e]) * sums_per_row + index * Word<T>::kSlots;
        PACE_EACH(s, Word<T>::kSlots) sums[s] += terms[s][e];
      }
    };
    differentiate_located(table, true, x, row, t, batch_at(run.gate + first), y, add);
  }
}

// The Table type for neighbouring columns at one x. A "piece" is the place of its first slot.
template <class T>
struct ValueTable : BatchTable<T> {
  const T* coeffs;
  int stride;

  template <int N>
  PACE_INLINE void fetch(const int (&place)[N], int index, Slots<T, N>& slots) const {
    const T* word = coeffs + place[0] + index * Word<T>::kSlots * stride;
    PACE_EACH_UNROLLED(s, Word<T>::kSlots) { PACE_EACH(e, N) slots[s][e] = word[s * stride + e]; }
  }
};

template <Infinities kInfinities, class T>
PACE_INLINE void evaluate_across(const ValueTable<T>& table, int columns, T x, int first, T t,
                                 T* values) {
  constexpr int N = kLanes<T>;
  for (int column = 0; column < columns; column += N) {
    T xs[N], ts[N], y[N];
    int place[N];
    PACE_EACH(e, N) {
      xs[e] = x;
      ts[e] = t;
      place[e] = first + column + e;
    }
    evaluate_located<kInfinities>(table, xs, place, ts, y);
    PACE_EACH(e, N) values[column + e] = y[e];
  }
}

// The lanes run along the columns, whose coefficients then need no gathering.
template <class T>
void evaluate_values(const CpuTable<T>& source, const ValueRun<T>& run) {
  const ValueTable<T> table{without_hardware(source), run.coeffs, run.stride};
  ValueTable<T> plain = table;
  plain.switches.mode = Mode::kExtend;
  alignas(kVectorBytes) Batch<T> t;
  alignas(kVectorBytes) Batch<int> piece;
  locate(table, batch_at(run.x), piece, t);
  const int per_piece = source.piece_bytes / sizeof(T) * run.stride, columns = run.columns;
  for (int e = 0; e < run.count; ++e) {
    const T x = run.x[e];
    T* const y = run.y + e * columns;
    if (is_infinite(t[e]) ||
        (table.switches.mode != Mode::kExtend && is_outside(*table.bounds, x))) {
      evaluate_across<Infinities::kMatter>(table, columns, x, piece[e] * per_piece, t[e], y);
    } else {
      evaluate_across<Infinities::kIgnored>(plain, columns, x, piece[e] * per_piece, t[e], y);
    }
  }
}

}  // namespace
}  // namespace pace::cpu
