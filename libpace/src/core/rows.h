// Softmax and the norms. A Row type says where one row's values are kept, and provides:
//
//   first()               the value in column 0
//   fold(op)              a reduction over all columns, the same for all who share the row
//   mapped(f)             a Row whose batches have been through f; this one is then spent
//   write(f, norm)        stores f(value), through the norm's weight and bias unless null
#pragma once

#include "core/roles.h"

namespace pace {

inline pace_dtype softmax_dtype(const pace_table& exp, const pace_table& reciprocal,
                                pace_dtype x_dtype) {
  return arithmetic_dtype(arithmetic_dtype(exp.coeffs_dtype, reciprocal.coeffs_dtype), x_dtype);
}

// The axis along which rows run. Steps are in bytes.
struct Line {
  int64_t width, x_step, out_step, grad_step;
};

// A value for each column.
struct Columns {
  char* data;  // may be null
  int64_t step;
  pace_dtype dtype;

  PACE_HD char* at(int64_t column) const { return data + column * step; }
};

struct Norm {
  Columns weight, bias;
  double eps;
  bool centred;
};

template <class T>
struct Greatest {
  static constexpr T kIdentity = -kInfinity<T>;
  PACE_HD T add(T total, T value) const { return merge(total, value); }
  template <class U>
  PACE_HD static U merge(U a, U b) {
#ifdef __CUDA_ARCH__
    return fmax(a, b);
#else
    return larger(a, b);
#endif
  }
};

template <class T>
struct Sum {
  static constexpr T kIdentity = 0;
  PACE_HD T add(T total, T value) const { return total + value; }
  template <class U>
  PACE_HD static U merge(U a, U b) {
    return a + b;
  }
};

template <class T>
struct SumFrom : Sum<T> {
  T pivot;
  PACE_HD T add(T total, T value) const { return total + (value - pivot); }
};

// The mean is kept as an offset from a pivot, so a large common offset costs no accuracy.
template <class T>
struct Deviation {
  T pivot, mean;
  PACE_HD T operator()(T value) const { return (value - pivot) - mean; }
};

template <class T>
struct SumOfSquares : Sum<T> {
  Deviation<T> deviation;
  PACE_HD T add(T total, T value) const { return fused(deviation(value), deviation(value), total); }
};

template <class T, class Row, class Exp, class Reciprocal>
PACE_HD void softmax_row(Row& row, const Exp& exp, T factor, const Reciprocal& reciprocal) {
  const T greatest = row.fold(Greatest<T>{});
  auto&& weights = row.mapped([&](auto& values) { exp(greatest, values); });
  const T scale = reciprocal(weights.fold(Sum<T>{}) * factor) * factor;
  weights.write([&](T weight) { return weight * scale; }, nullptr);
}

template <class T, class Row>
PACE_HD Deviation<T> find_deviation(Row& row, T per_column, const Norm& norm) {
  const T pivot = norm.centred ? row.first() : T(0);
  return {pivot, norm.centred ? row.fold(SumFrom<T>{{}, pivot}) * per_column : T(0)};
}

template <class T, class Row, class Rsqrt>
PACE_HD void normalize_row(Row& row, T per_column, const Norm& norm, const Rsqrt& rsqrt) {
  const Deviation<T> deviation = find_deviation(row, per_column, norm);
  const T scale = rsqrt(row.fold(SumOfSquares<T>{{}, deviation}) * per_column + T(norm.eps));
  row.write([&](T value) { return deviation(value) * scale; }, &norm);
}

}  // namespace pace
