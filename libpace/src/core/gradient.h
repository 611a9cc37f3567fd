// The gradients of sum(g * table(x)).
#pragma once

#include "core/evaluate.h"

namespace pace {

// Coefficient gradients are gathered as sums of weight * t^k. They are laid out in words like the
// coefficients of the derivative being differentiated; what lands in the padding is ignored.
template <class T>
struct SumsLayout {
  int degree, order;

  // `slope` is the table one derivative higher.
  template <class Table>
  PACE_HD static SumsLayout under(const Table& slope) {
    return {slope.degree, slope.order - 1};
  }

  PACE_HD int words_per_piece() const {
    return Word<T>::count_for(derivative_degree(degree, order));
  }
  PACE_HD int sums_per_piece() const { return words_per_piece() * Word<T>::kSlots; }

  // The gradient of a piece's k-th coefficient, from sum(i): the total of the i-th sum.
  template <class Total>
  PACE_HD double gradient(int piece, int k, Total sum) const {
    const double total =
        sum(piece * sums_per_piece() + Word<T>::padding_for(derivative_degree(degree, order)) +
            smaller(k, derivative_degree(degree, order)));
    return k > degree - order ? 0 : total * falling_factorial(degree - k, order);
  }
};

// One batch. `slope` gives grad_x if `wants_x`, and add(index, piece, terms) takes the terms for
// word `index` of each element's piece.
template <class Table, class T, int N, class Add>
PACE_HD void differentiate_located(const Table& slope, bool wants_x, const T (&x)[N],
                                   const int (&piece)[N], const T (&t)[N], const T (&g)[N],
                                   T (&grad_x)[N], Add add) {
  const auto layout = SumsLayout<T>::under(slope);
  T weight[N];
  if (wants_x) {
    evaluate_located(slope, x, piece, t, grad_x);
    PACE_EACH(e, N) grad_x[e] *= g[e];
  }
  PACE_EACH(e, N) weight[e] = is_nan(t[e]) ? t[e] : g[e];
  undo_mapping(slope.switches, *slope.bounds, layout.order, x, weight);
  PACE_NO_UNROLL
  for (int index = layout.words_per_piece() - 1; index >= 0; --index) {
    Slots<T, N> terms;
    PACE_EACH(e, N) {
      PACE_EACH(s, Word<T>::kSlots) {
        terms[Word<T>::kSlots - 1 - s][e] = weight[e];
        weight[e] *= t[e];
      }
    }
    add(index, piece, terms);
  }
}

template <class Table, class T, int N, class Add>
PACE_HD void differentiate(const Table& slope, bool wants_x, const T (&x)[N], const T (&g)[N],
                           T (&grad_x)[N], Add add) {
  T t[N];
  int piece[N];
  locate(slope, x, piece, t);
  differentiate_located(slope, wants_x, x, piece, t, g, grad_x, add);
}

// Where the gradients go: a (pieces, degree + 1) array.
struct CoeffArray {
  char* data;
  pace_dtype dtype;
  int64_t row_stride, column_stride;

  PACE_HD void put(int piece, int k, double value) const {
    store(data + piece * row_stride + k * column_stride, dtype, value);
  }
};

}  // namespace pace
