// What the back ends do for a table with columns. The entry points have checked the arguments.
#pragma once

#include "core/columns.h"
#include "geometry.h"

namespace pace {

// out = table(x) * gate. With `grad_coeffs`, the table is one derivative higher than the one being
// differentiated, the gate is grad_out, and out may have been left out.
struct ColumnCall {
  const pace_table& table;
  const Geometry& positions;
  ColumnSteps steps;
  ColumnCoeffs grad_coeffs;
};

// How many float64 sums a coefficient gradient gathers, at most.
inline size_t most_column_sums(const pace_table& table) {
  return size_t(table.columns) * table.pieces * round_up(table.degree + 1, Word<float>::kSlots);
}

namespace cpu {
void run_columns(const ColumnCall& call);
}

namespace cuda {
// The workspace has room for the plan, unless the table has one, and then for the sums.
void run_columns(const ColumnCall& call, const pace_context& context);
}  // namespace cuda

}  // namespace pace
