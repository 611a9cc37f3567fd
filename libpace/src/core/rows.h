// Softmax and the norms. A Row type says where one row's values are kept, and provides:
//
//   first()               the value in column 0
//   fold(op)              a reduction over all columns, the same for all who share the row
//   mapped(f)             a Row whose batches have been through f; this one is then spent
//   write(f, norm)        stores f(value), through the norm's weight and bias unless null
#pragma once

#include "core/evaluate.h"

namespace pace {

// The axis along which rows run. Steps are in bytes.
struct Line {
  int64_t width, x_step, out_step;
};

// A value for each column.
struct Columns {
  const char* data;  // may be null
  int64_t step;
  pace_dtype dtype;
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

// An exp table as softmax uses it: on differences that are <= 0, and exactly 0 below a cutoff.
// That leaves nothing for the general rules to do.
template <class Table, class T>
class SoftmaxExp {
 public:
  PACE_HD explicit SoftmaxExp(const Table& table)
      : pieces_(table),
        reduced_(table.switches.mode == Mode::kExp),
        cutoff_(reduced_ ? ExpConstants<T>::kLeast
                         : larger(ExpConstants<T>::kLeast, table.bounds->lowest)) {
    pieces_.switches.mode = Mode::kExtend;
    pieces_.order = 0;
  }

  // The results come in this unit.
  PACE_HD T unit() const { return reduced_ ? power_of_two<T>(-kLift) : T(1); }

  // Whatever is computed for a difference below the cutoff is discarded.
  template <int N>
  PACE_HD void operator()(T greatest, T (&values)[N]) const {
    T difference[N], t[N];
    PACE_EACH(e, N) t[e] = difference[e] = values[e] - greatest;
    if (reduced_) PACE_EACH(e, N) t[e] = reduce_exp(difference[e]).argument;
    evaluate<Infinities::kIgnored>(pieces_, t, values);
    if (reduced_)
      PACE_EACH(e, N) values[e] *= power_of_two<T>(reduce_exp(difference[e]).exponent + kLift);
    PACE_EACH(e, N) values[e] = difference[e] < cutoff_ ? T(0) : values[e];
  }

 private:
  // Keeps the power of two a normal number, so that one product applies it.
  static constexpr int kLift = Ieee<T>::kBias / 2;

  Table pieces_;
  bool reduced_;
  T cutoff_;
};

template <class T, class Row, class Exp, class Reciprocal>
PACE_HD void softmax_row(Row& row, const Exp& exp, T unit, const Reciprocal& reciprocal) {
  const T greatest = row.fold(Greatest<T>{});
  auto&& weights = row.mapped([&](auto& values) { exp(greatest, values); });
  const T scale = reciprocal(weights.fold(Sum<T>{}) * unit) * unit;
  weights.write([&](T weight) { return weight * scale; }, nullptr);
}

template <class T, class Row, class Rsqrt>
PACE_HD void normalize_row(Row& row, T per_column, const Norm& norm, const Rsqrt& rsqrt) {
  const T pivot = norm.centred ? row.first() : T(0);
  const T mean = norm.centred ? row.fold(SumFrom<T>{{}, pivot}) * per_column : T(0);
  const Deviation<T> deviation{pivot, mean};
  const T scale = rsqrt(row.fold(SumOfSquares<T>{{}, deviation}) * per_column + T(norm.eps));
  row.write([&](T value) { return deviation(value) * scale; }, &norm);
}

}  // namespace pace
