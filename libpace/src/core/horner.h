// Horner's rule, over coefficients that come in 16-byte words.
#pragma once

#include "core/dtype.h"

namespace pace {

// A piece's coefficients fill whole words, highest power first, after as many -0 as it takes.
template <class T>
struct alignas(16) Word {
  static constexpr int kSlots = 16 / sizeof(T);
  T slot[kSlots];

  PACE_HD static constexpr int count_for(int degree) { return degree / kSlots + 1; }
  PACE_HD static constexpr int padding_for(int degree) { return kSlots - 1 - degree % kSlots; }
};

// One word for each element of a batch, slot by slot.
template <class T, int N>
using Slots = T[Word<T>::kSlots][N];

template <class T, int N>
PACE_HD void put_word(const Word<T> word, int element, Slots<T, N>& slots) {
  PACE_EACH(s, Word<T>::kSlots) slots[s][element] = word.slot[s];
}

PACE_HD constexpr int derivative_degree(int degree, int order) { return larger(degree - order, 0); }

// What differentiating `order` times multiplies the coefficient of this power by.
PACE_HD double falling_factorial(int power, int order) {
  double product = 1;
  PACE_NO_UNROLL
  for (int k = 0; k < order; ++k) product *= power - k;
  return product;
}

// Word `index` of a derivative, from coefficient(k): the k-th of the polynomial's own.
template <class T, class Coefficient>
PACE_HD Word<T> assemble_word(int degree, int order, int index, Coefficient coefficient) {
  const int start =
      index * Word<T>::kSlots - Word<T>::padding_for(derivative_degree(degree, order));
  Word<T> word;
  PACE_EACH(s, Word<T>::kSlots) {
    const int k = start + s;
    word.slot[s] = k < 0 ? T(-0.0) : order > degree ? T(0) : coefficient(k);
    if (order > 0 && k >= 0) word.slot[s] *= T(falling_factorial(degree - k, order));
  }
  return word;
}

struct FusedStep {
  template <class T>
  PACE_HD T operator()(T sum, T t, T coefficient) const {
    return fused(sum, t, coefficient);
  }
};

// Gives the limit at infinite t, where a leading zero must not make NaN.
struct LimitStep {
  template <class T>
  PACE_HD T operator()(T sum, T t, T coefficient) const {
    return (sum == 0) & is_infinite(t) ? coefficient : fused(sum, t, coefficient);
  }
};

#ifdef __CUDA_ARCH__
// a * b + c rounded once to a 16-bit format, which holds all three.
PACE_HD float fused_in_16_bits(float a, float b, float c, pace_dtype format) {
  // Of the two floats around the exact result, the odd one rounds as that result does.
  const float below = __fmaf_rd(a, b, c), above = __fmaf_ru(a, b, c);
  return round_to(bits_of(below) & 1 ? below : above, format);
}
#endif

// A step rounded once to `format`, which holds the operands and is narrower than T.
struct NarrowStep {
  pace_dtype format;

  template <class T>
  PACE_HD T operator()(T sum, T t, T coefficient) const {
    return (sum == 0) & is_infinite(t) ? coefficient : rounded(sum, t, coefficient);
  }

  template <class T>
  PACE_HD T rounded(T sum, T t, T coefficient) const {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(T) == 4) return fused_in_16_bits(sum, t, coefficient, format);
#endif
    const double product = double(sum) * t;  // exact
    const double total = product + coefficient;
    const double added = total - product;
    const double lacking = (product - (total - added)) + (coefficient - added);
    return T(round_to(round_to_odd(total, lacking), format));
  }
};

// The zero to start from, so that the steps through the padding leave the leading coefficient as it
// is even if that is -0: the last product must be -0, and a negative t flips the sign at each step.
// Only the hardware promises the sign of a zero.
template <class T>
PACE_HD T leading_zero(T t, bool flips) {
  const auto sign = bits_of(T(-0.0));
  return bit_cast<T>(sign ^ (bits_of(t) & (flips ? sign : 0)));
}

// kWords is the count of words if that is known at compile time.
template <int kWords = 0, class Table, class Step, class T, int N>
PACE_HD void horner(const Table& table, Step step, const int (&piece)[N], const T (&t)[N],
                    T (&y)[N]) {
  const int degree = derivative_degree(table.degree, table.order);
  const int words = kWords ? kWords : Word<T>::count_for(degree);
  PACE_EACH(e, N)
  y[e] = leading_zero(t[e], table.switches.is_unit() && Word<T>::padding_for(degree) % 2 == 0);
  int index = 0;
  PACE_UNROLL_BY(kWords ? kWords : 1)
  do {
    Slots<T, N> slots;
    table.fetch(piece, index, slots);
    PACE_EACH(e, N) { PACE_EACH(s, Word<T>::kSlots) y[e] = step(y[e], t[e], slots[s][e]); }
  } while (++index < words);
}

// The polynomials and their derivatives, side by side.
template <class Table, class T, int N>
PACE_HD void horner_with_slope(const Table& table, const int (&piece)[N], const T (&t)[N],
                               T (&y)[N], T (&slope)[N]) {
  PACE_EACH(e, N) y[e] = slope[e] = 0;
  PACE_NO_UNROLL
  for (int index = 0; index < Word<T>::count_for(table.degree); ++index) {
    Slots<T, N> slots;
    table.fetch(piece, index, slots);
    PACE_EACH(e, N) {
      PACE_EACH(s, Word<T>::kSlots) {
        slope[e] = fused(slope[e], t[e], y[e]);
        y[e] = fused(y[e], t[e], slots[s][e]);
      }
    }
  }
}

#if __CUDA_ARCH__ >= 800
// Horner's rule in the GPU's own 16-bit arithmetic, which takes two elements at a time.
template <pace_dtype kFormat, class Table, int N>
PACE_HD void horner_in_pairs(const Table& table, const int (&piece)[N], const float (&t)[N],
                             float (&y)[N]) {
  constexpr uint32_t kSigns = 0x80008000;
  const uint32_t flips = Word<float>::padding_for(table.degree) % 2 == 0 ? kSigns : 0;
  uint32_t at[N / 2], sum[N / 2];
  PACE_EACH(p, N / 2) {
    at[p] = narrow_pair(t[2 * p], t[2 * p + 1], kFormat);
    sum[p] = kSigns ^ (at[p] & flips);  // as leading_zero
  }
  PACE_NO_UNROLL
  for (int index = 0; index < Word<float>::count_for(table.degree); ++index) {
    Slots<float, N> slots;
    table.fetch(piece, index, slots);
    PACE_EACH(p, N / 2) {
      PACE_EACH(s, Word<float>::kSlots) {
        const uint32_t term = narrow_pair(slots[s][2 * p], slots[s][2 * p + 1], kFormat);
        if (kFormat == PACE_FLOAT16) {
          asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(sum[p]) : "r"(at[p]), "r"(term));
        } else {
          asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(sum[p]) : "r"(at[p]), "r"(term));
        }
      }
    }
  }
  PACE_EACH(e, N) y[e] = from_16_bits(uint16_t(sum[e / 2] >> e % 2 * 16), kFormat);
}
#endif

// Horner's rule with each step rounded to the table's format.
template <class Table, class T, int N>
PACE_HD void narrow_horner(const Table& table, const int (&piece)[N], const T (&t)[N], T (&y)[N]) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 4 && N % 2 == 0) {
    if (table.format == PACE_FLOAT16) {
      horner_in_pairs<PACE_FLOAT16>(table, piece, t, y);
    } else {
      horner_in_pairs<PACE_BFLOAT16>(table, piece, t, y);
    }
    bool any_infinite = false;
    PACE_EACH(e, N) any_infinite |= is_infinite(t[e]);
    if (!any_infinite) return;
    PACE_EACH(e, N) {
      T limit[1] = {y[e]};
      if (is_infinite(t[e])) horner(table, LimitStep{}, {piece[e]}, {t[e]}, limit);
      y[e] = limit[0];
    }
    return;
  }
#endif
  horner(table, NarrowStep{table.format}, piece, t, y);
}

}  // namespace pace
