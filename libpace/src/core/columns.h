// Tables with columns. A plan holds the pieces of one column after those of another, so the
// evaluator serves them as it is: it is given a piece's row in place of the piece.
#pragma once

#include "core/gradient.h"
#include "core/space.h"

namespace pace {

// How a call's arrays go from one column to the next, in bytes. Its Elements are the positions:
// the elements of the first column.
struct ColumnSteps {
  int count;
  int64_t x, gate, out;
  bool shares_x;  // every column reads the same x
  bool sums_out;  // out is like that x, and takes the sum over the columns

  // Whether neighbouring columns lie closer together in memory than neighbouring positions.
  bool are_abreast(const Elements& positions) const {
    if (positions.space.count == 1) return true;
    const int64_t across = !shares_x ? x : positions.gate.data ? gate : out;
    const Operand& wide = !shares_x             ? positions.x
                          : positions.gate.data ? positions.gate
                                                : positions.out;
    return count > 1 && larger(across, -across) < larger(wide.strides[0], -wide.strides[0]);
  }
};

// Where the gradients go: a (pieces, degree + 1, columns) array. Its data is null if there is none.
struct ColumnCoeffs {
  CoeffArray first;
  int64_t step;

  PACE_HD void put(int column, int piece, int k, double value) const {
    CoeffArray own = first;
    own.data += column * step;
    own.put(piece, k, value);
  }
};

// Tells the compiler that a table with columns has no hardware arithmetic or range reduction.
PACE_HD void rule_out_hardware(Switches& switches) {
  switches.arithmetic = PACE_ARITHMETIC_WIDE;
#ifdef __CUDA_ARCH__
  // nvcc makes no use of the other form.
  __builtin_assume(switches.mode >= Mode::kExtend && switches.mode <= Mode::kZero);
#else
  if (switches.mode > Mode::kZero) __builtin_unreachable();
#endif
}

// The rows of a batch, where the pieces of one column are `stride` rows apart.
template <int N>
PACE_HD void rows_of(const int (&piece)[N], int stride, const int (&first_row)[N], int (&row)[N]) {
  PACE_EACH(e, N) row[e] = piece[e] * stride + first_row[e];
}

}  // namespace pace
