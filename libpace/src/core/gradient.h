// What one batch adds to the gradients of sum(g * table(x)).
#pragma once

#include "core/evaluate.h"

namespace pace {

// `slope` is the table one derivative higher; it gives grad_x if `wants_x`.
// add(k, piece, term) takes the terms for the k-th coefficient of each element's piece.
template <class Table, class T, int N, class Add>
PACE_HD void differentiate(const Table& slope, bool wants_x, const T (&x)[N], const T (&g)[N],
                           T (&grad_x)[N], Add add) {
  const int order = slope.order - 1;
  T t[N], weight[N];
  int piece[N];
  locate(slope, x, piece, t);
  if (wants_x) {
    evaluate_located(slope, x, piece, t, grad_x);
    PACE_EACH(e, N) grad_x[e] *= g[e];
  }
  PACE_EACH(e, N) weight[e] = is_nan(t[e]) ? t[e] : g[e];
  undo_mapping(slope.switches, *slope.bounds, order, x, weight);
  PACE_NO_UNROLL
  for (int power = order; power <= slope.degree; ++power) {
    T term[N];
    PACE_EACH(e, N) term[e] = weight[e];
    if (order > 0) {
      const T factor = T(falling_factorial(power, order));
      PACE_EACH(e, N) term[e] *= factor;
    }
    add(slope.degree - power, piece, term);
    PACE_EACH(e, N) weight[e] *= t[e];
  }
}

// Where the sums go: a (pieces, degree + 1) array.
struct CoeffArray {
  char* data;
  pace_dtype dtype;
  int columns;
  int64_t row_stride, column_stride;

  PACE_HD char* address(int index) const {
    return data + index / columns * row_stride + index % columns * column_stride;
  }
};

}  // namespace pace
