// The passes that an operation makes over a row, for both kinds of row. A Share is one thread's
// part of a row, in spans of kSize neighbouring columns, and provides:
//
//   T, kSize, Values             the arithmetic type, and a span's worth of it
//   kSlots                       the spans that it keeps in registers; 0 if it reads them again
//   each<kReadsGrad>(backwards, visit)               a pass that calls visit(span)
//   fold<Op, kReadsGrad>(backwards, totals, add)     a pass that calls add(span, totals), and then
//                                                    merges the totals over the row's threads
//   first(), greatest()          of the whole row
//   read(span, ...), write(span, values), live(span)
#pragma once

#include "core/row_gradients.h"
#include "cuda/threads.cuh"

namespace pace::cuda {

// Replaces the values beyond the row's ends.
template <class Share, class T, int N>
PACE_DEVICE void pad(const Share& share, typename Share::Span span, T padding, T (&values)[N]) {
  if (span.whole) return;
  const uint32_t live = share.live(span);
  PACE_EACH(e, N) values[e] = live >> e & 1 ? values[e] : padding;
}

// Where a ShareRow's values come from: x itself, x through a function, or registers.
struct FromX {
  template <class Share>
  PACE_DEVICE void read(Share& share, typename Share::Span span,
                        typename Share::Values& values) const {
    share.read(span, values);
  }
};

template <class Map>
struct Recomputed {
  Map map;

  template <class Share>
  PACE_DEVICE void read(Share& share, typename Share::Span span,
                        typename Share::Values& values) const {
    share.read(span, values);
    map(values);
  }
};

template <class Share>
struct Kept {
  typename Share::Values slots[Share::kSlots];

  PACE_DEVICE void read(Share&, typename Share::Span span, typename Share::Values& values) const {
    PACE_EACH(e, Share::kSize) values[e] = slots[span.slot][e];
  }
};

// The Row of core/rows.h. Its passes change direction, so that each begins with what a cache is
// most likely to hold still.
template <class Share, class Source = FromX>
struct ShareRow {
  using T = typename Share::T;
  using Values = typename Share::Values;
  Share& share;
  bool backwards = false;  // the next pass
  Source source;

  PACE_DEVICE explicit ShareRow(Share& own, bool back = false) : share(own), backwards(back) {}
  PACE_DEVICE ShareRow(Share& own, bool back, Source from)
      : share(own), backwards(back), source(from) {}

  PACE_DEVICE T first() const { return share.first(); }

  template <class Map>
  PACE_DEVICE auto mapped(Map map) const {
    if constexpr (Share::kSlots == 0) {
      return ShareRow<Share, Recomputed<Map>>(share, backwards, {map});
    } else {
      ShareRow<Share, Kept<Share>> row(share);
      share.keep(row.source.slots, [&](auto span, Values& values) {
        share.read(span, values);
        map(values);
      });
      return row;
    }
  }

  PACE_DEVICE T fold(Greatest<T>) {
    static_assert(std::is_same_v<Source, FromX>);
    backwards = true;
    return share.greatest();
  }

  template <class Op>
  PACE_DEVICE T fold(Op op) {
    T total[1];
    share.template fold<Op, false>(backwards, total, [&](auto span, auto& part) {
      Values values;
      source.read(share, span, values);
      if (span.whole) {
        PACE_EACH(e, Share::kSize) part[0] = op.add(part[0], values[e]);
      } else {
        const uint32_t live = share.live(span);
        PACE_EACH(e, Share::kSize) if (live >> e & 1) part[0] = op.add(part[0], values[e]);
      }
    });
    backwards = !backwards;
    return total[0];
  }

  template <class Finish>
  PACE_DEVICE void write(Finish finish, const Norm* norm) const {
    share.template each<false>(backwards, [&](auto span) {
      Values y, columns;
      source.read(share, span, y);
      PACE_EACH(e, Share::kSize) y[e] = finish(y[e]);
      if (norm && norm->weight.data) {
        share.read(span, norm->weight, columns);
        PACE_EACH(e, Share::kSize) y[e] *= columns[e];
      }
      if (norm && norm->bias.data) {
        share.read(span, norm->bias, columns);
        PACE_EACH(e, Share::kSize) y[e] += columns[e];
      }
      share.write(span, y);
    });
  }
};

template <class T>
struct ValueAndSlope {
  T value, slope;
};

// reciprocal(sum) gives a ValueAndSlope. A share that can keeps the slopes from its second pass.
template <class Share, class Exp, class Reciprocal>
PACE_DEVICE void softmax_backward(Share& share, const Exp& exp, const Reciprocal& reciprocal) {
  using T = typename Share::T;
  using Values = typename Share::Values;
  using Gradient = SoftmaxGradient<T>;
  static_assert(Share::kSlots * Share::kSize <= 32);
  const T greatest = share.greatest();
  // It returns a bit for each column that has the greatest x.
  const auto weigh = [&](auto span, Values& weight, Values& slope, Values& grad) {
    if constexpr (Share::kSlots > 0) {
      share.read(span, weight);
    } else {
      share.read(span, weight, grad);
      pad(share, span, -kInfinity<T>, weight);
    }
    uint32_t ties = 0;
    PACE_EACH(e, Share::kSize) if (weight[e] == greatest) ties |= 1 << e;
    exp.with_slopes(greatest, weight, slope);
    if constexpr (Share::kSlots > 0) share.read_grad(span, grad);  // late, to spare registers
    return ties;
  };
  const auto add = [&](auto span, Values& slope, typename Gradient::Sums& sums) {
    Values weight, grad;
    const uint32_t ties = weigh(span, weight, slope, grad);
    PACE_EACH(e, Share::kSize) Gradient::add(sums, weight[e], slope[e], grad[e]);
    sums[Gradient::kTies] += __popc(ties);
    return ties;
  };
  typename Gradient::Sums sums = {};
  [[maybe_unused]] Values slopes[larger(Share::kSlots, 1)];
  [[maybe_unused]] uint32_t all_ties = 0;
  if constexpr (Share::kSlots > 0) {
    share.keep(slopes, [&](auto span, Values& slope) {
      all_ties |= add(span, slope, sums) << span.slot * Share::kSize;
    });
    share.template merge<Sum<T>>(sums);
  } else {
    share.template fold<Sum<T>, true>(true, sums,
                                      [&](auto span, auto& part) { add(span, slopes[0], part); });
  }
  const ValueAndSlope<T> scale = reciprocal(sums[Gradient::kWeights]);
  const Gradient gradient(sums, scale.value, scale.slope);
  share.template each<true>(false, [&](auto span) {
    Values slope, grad;
    uint32_t ties;
    if constexpr (Share::kSlots > 0) {
      share.read_grad(span, grad);
      PACE_EACH(e, Share::kSize) slope[e] = slopes[span.slot][e];
      ties = all_ties >> span.slot * Share::kSize;
    } else {
      Values weight;
      ties = weigh(span, weight, slope, grad);
    }
    PACE_EACH(e, Share::kSize) grad[e] = gradient(slope[e], grad[e], ties >> e & 1);
    share.write(span, grad);
  });
}

// rsqrt(variance) gives a ValueAndSlope. sums.add(column, grad, normalized x) takes a
// span's terms of the other two gradients.
template <class Share, class Rsqrt, class Sums>
PACE_DEVICE void norm_backward(Share& share, const Norm& norm, typename Share::T per_column,
                               const Rsqrt& rsqrt, const Sums& sums) {
  using T = typename Share::T;
  using Values = typename Share::Values;
  using Gradient = NormGradient<T>;
  ShareRow<Share> row(share);
  const Deviation<T> deviation_of = find_deviation(row, per_column, norm);
  const auto read = [&](auto span, Values& deviation, Values& grad, Values& weighted) {
    PACE_EACH(e, Share::kSize) weighted[e] = 1;
    if (norm.weight.data) share.read(span, norm.weight, weighted);
    share.read(span, deviation, grad);
    PACE_EACH(e, Share::kSize) {
      deviation[e] = deviation_of(deviation[e]);
      weighted[e] *= grad[e];
    }
    pad(share, span, T(0), deviation);
  };
  typename Gradient::Sums totals;
  share.template fold<Sum<T>, true>(row.backwards, totals, [&](auto span, auto& part) {
    Values deviation, grad, weighted;
    read(span, deviation, grad, weighted);
    PACE_EACH(e, Share::kSize) Gradient::add(part, deviation[e], weighted[e]);
  });
  const ValueAndSlope<T> scale = rsqrt(Gradient::rsqrt_input(totals, per_column, norm));
  const Gradient gradient(totals, per_column, norm, scale.value, scale.slope);
  share.template each<true>(!row.backwards, [&](auto span) {
    Values deviation, grad, values;
    read(span, deviation, grad, values);
    PACE_EACH(e, Share::kSize) values[e] = gradient(deviation[e], values[e]);
    if (share.has_out()) share.write(span, values);
    PACE_EACH(e, Share::kSize) values[e] = gradient.normalized(deviation[e]);
    sums.add(span.column, grad, values);
  });
}

}  // namespace pace::cuda
