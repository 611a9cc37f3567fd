// Evaluation and gradients of a table with columns.
#pragma once

#include "core/columns.h"
#include "cpu/simd/batch_table.h"

namespace pace::cpu {
namespace {

template <class T>
void process_columns(const CpuTable<T>& source, const ColumnRun<T>& run) {
  BatchTable<T> table(source);
  table.format = kDtypeOf<T>;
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

}  // namespace
}  // namespace pace::cpu
