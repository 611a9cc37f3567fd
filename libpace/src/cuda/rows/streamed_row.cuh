// A row of any width, step and dtype that is read again for each pass, mostly from a cache.
// Its threads take packs of neighbouring columns in turn, and a thread's are the same in each pass.
#pragma once

#include "cuda/kernels.cuh"
#include "cuda/rows/lines.cuh"
#include "cuda/rows/passes.cuh"
#include "cuda/rows/team.cuh"

namespace pace::cuda {

struct StreamedRows {
  Elements starts;
  Line line;
  StreamTiling tiling;
  int64_t whole_columns;  // a pack that starts before this column ends within the row
};

// It is out of line to keep the kernels small.
__device__ __noinline__ inline char* start_of_row(const Space& space, const Operand& starts,
                                                  int64_t row) {
  return space.address(starts, row);
}

// It is a Share of rows/passes.cuh. S is how the elements are stored; doubles serve every dtype.
// With kSplitsLoop, the aligned packs within a row get a loop of their own, which doubles the code.
template <class S, class Arithmetic, bool kSplitsLoop = false>
class StreamedRow {
 public:
  using T = Arithmetic;
  static constexpr int kSize = kPackSize<S>, kSlots = 0;
  using Values = T[kSize];

  // The columns of one pack. The first and the last pack can reach beyond the row.
  struct Span {
    int64_t column;
    bool whole;
    bool packed = false;  // known to be whole, and aligned in every array
  };

  PACE_DEVICE explicit StreamedRow(const StreamedRows& rows)
      : rows_(rows), team_(rows.tiling), members_log2_(rows.tiling.members_log2) {
    prefetch(first_row() + team_.row_in_block());
  }

  // How many columns before this thread's first row its packs start, so that they are aligned.
  PACE_DEVICE int first_lead() const { return lead_of(first_row() + team_.row_in_block()); }
  PACE_DEVICE int row_in_block() const { return team_.row_in_block(); }
  PACE_DEVICE bool is_first_member() const { return team_.member() == 0; }

  // Calls process() on each of this block's rows in turn. All its threads must come here.
  // With a `lead` of 0 or more every row has that one, and so a thread keeps its columns.
  template <class Process>
  PACE_DEVICE void for_each_row(Process process, int lead = -1) {
    const Space& space = rows_.starts.space;
    const int64_t stride =
        int64_t(gridDim.x / rows_.tiling.grid.cluster) * rows_.tiling.rows_per_block;
    PACE_NO_UNROLL
    for (int64_t first = first_row(); first < space.count; first += stride) {
      const int64_t row = first + team_.row_in_block(), safe_row = smaller(row, space.count - 1);
      x_ = start_of_row(space, rows_.starts.x, safe_row);
      if (rows_.starts.grad.data) grad_ = start_of_row(space, rows_.starts.grad, safe_row);
      if (rows_.starts.out.data) out_ = start_of_row(space, rows_.starts.out, safe_row);
      start_ = team_.member() * kSize - (lead < 0 ? lead_at(out_ ? out_ : x_) : lead);
      // A thread whose row is past the end has no packs, but takes part in the merges.
      packs_ = row == safe_row ? own_packs(start_) : 0;
      x_packed_ = has_packs<S>(x(), start_);
      grad_packed_ = has_packs<S>(grad(), start_);
      out_packed_ = has_packs<S>(out(), start_);
      prefetch(row + stride);
      process();
    }
    team_.finish();
  }

  template <bool kReadsGrad, class Visit>
  PACE_DEVICE void each(bool backwards, Visit visit) const {
    const int step = (backwards ? -kSize : kSize) * (1 << members_log2_);
    int64_t column = backwards ? start_ - int64_t(packs_ - 1) * step : start_;
    PACE_NO_UNROLL
    for (int left = packs_; left > 0; --left, column += step) {
      if (kSplitsLoop && is_whole(column) && x_packed_ && out_packed_ &&
          (!kReadsGrad || grad_packed_)) {
        PACE_NO_UNROLL
        for (; left > 1; --left, column += step) {
          if (left > kAhead + 1) prefetch_pack<kReadsGrad>(column + kAhead * step);
          visit(Span{column, true, true});
        }
      }
      if (left > kAhead + 1 && x_packed_) prefetch_pack<kReadsGrad>(column + kAhead * step);
      visit(Span{column, is_whole(column)});
    }
  }

  // A pass that calls add(span, totals), and then merges the totals over the row.
  template <class Op, bool kReadsGrad, int K, class Add>
  PACE_DEVICE void fold(bool backwards, T (&totals)[K], Add add) {
    // Summing in two levels bounds the rounding error on a very long row.
    constexpr int kPacksPerPart = 32;
    T part[K];
    int taken = 0;
    PACE_EACH(k, K) totals[k] = part[k] = Op::kIdentity;
    each<kReadsGrad>(backwards, [&](Span span) {
      add(span, part);
      if (++taken % kPacksPerPart) return;
      PACE_EACH(k, K) totals[k] = Op::merge(totals[k], part[k]);
      PACE_EACH(k, K) part[k] = Op::kIdentity;
    });
    PACE_EACH(k, K) totals[k] = Op::merge(totals[k], part[k]);
    team_.template merge<Op>(totals);
  }

  PACE_DEVICE T greatest() {
    T total[1] = {-kInfinity<T>};
    each<false>(false, [&](Span span) {
      Values values;
      read(span, values);
      pad(*this, span, -kInfinity<T>, values);
      PACE_EACH(e, kSize) total[0] = Greatest<T>::merge(total[0], values[e]);
    });
    team_.template merge<Greatest<T>>(total);
    return total[0];
  }

  PACE_DEVICE int64_t width() const { return rows_.line.width; }
  PACE_DEVICE bool has_out() const { return rows_.starts.out.data; }
  PACE_DEVICE T first() const { return load<T>(x_, dtype()); }

  PACE_DEVICE void read(Span span, Values& values) const {
    widen<S>(read_pack<S>(x(), span.column, width(), span.packed || (span.whole && x_packed_)),
             dtype(), values);
  }

  // Both loads are issued before either is waited for.
  PACE_DEVICE void read(Span span, Values& values, Values& grads) const {
    const Pack x_pack =
        read_pack<S>(x(), span.column, width(), span.packed || (span.whole && x_packed_));
    const Pack grad_pack =
        read_pack<S>(grad(), span.column, width(), span.packed || (span.whole && grad_packed_));
    with_constant<S>(dtype(), [&](auto known) {
      widen<S>(x_pack, known.value, values);
      widen<S>(grad_pack, known.value, grads);
    });
  }

  // A norm's weight or bias, of any dtype.
  PACE_DEVICE void read(Span span, const Columns& vector, Values& values) const {
    if (sizeof(S) == sizeof(T) || vector.dtype == dtype()) {
      const bool whole = span.whole && has_packs<S>(vector, start_);
      return widen<S>(read_pack<S>(vector, span.column, width(), whole), dtype(), values);
    }
    const bool whole = span.whole && has_packs<T>(vector, start_);
    PACE_EACH(half, kSize / kPackSize<T>) {
      const Pack pack = read_pack<T>(vector, span.column + half * kPackSize<T>, width(), whole);
      PACE_EACH(e, kPackSize<T>) values[half * kPackSize<T> + e] = element_of<T>(pack, e);
    }
  }

  PACE_DEVICE void write(Span span, const Values& values) const {
    write_pack<S>(out(), span.column, width(), span.packed || (span.whole && out_packed_),
                  narrow<S>(values, dtype()));
  }

  // A bit for each of the span's columns that is within the row.
  PACE_DEVICE uint32_t live(Span span) const { return live_columns<S>(span.column, width()); }

 private:
  static constexpr int kAhead = 4;  // packs that a thread asks the L2 cache for early

  PACE_DEVICE pace_dtype dtype() const {
    return sizeof(S) == 4 ? PACE_FLOAT32 : rows_.starts.dtype;
  }
  PACE_DEVICE Columns x() const { return {x_, rows_.line.x_step, dtype()}; }
  PACE_DEVICE Columns grad() const { return {grad_, rows_.line.grad_step, dtype()}; }
  PACE_DEVICE Columns out() const { return {out_, rows_.line.out_step, dtype()}; }

  PACE_DEVICE bool is_whole(int64_t column) const {
    return uint64_t(column) < uint64_t(rows_.whole_columns);
  }

  template <bool kReadsGrad>
  PACE_DEVICE void prefetch_pack(int64_t column) const {
    prefetch_line<Cache::kL2>(x_ + column * sizeof(S));
    if (kReadsGrad && grad_packed_) prefetch_line<Cache::kL2>(grad_ + column * sizeof(S));
  }

  PACE_DEVICE int64_t first_row() const {
    return int64_t(blockIdx.x / rows_.tiling.grid.cluster) * rows_.tiling.rows_per_block;
  }

  PACE_DEVICE int own_packs(int start) const {
    const int64_t last = width() - 1 - start;
    return last < 0 ? 0 : (uint64_t(last) / kSize >> members_log2_) + 1;
  }

  PACE_DEVICE int lead_at(const char* row) const {
    return rows_.line.x_step == sizeof(S) ? uintptr_t(row) % sizeof(Pack) / sizeof(S) : 0;
  }

  PACE_DEVICE int lead_of(int64_t row) const {
    const Elements& starts = rows_.starts;
    return lead_at(start_of_row(starts.space, starts.out.data ? starts.out : starts.x,
                                smaller(row, starts.space.count - 1)));
  }

  // Asks for this thread's first packs of a row that is yet to come.
  PACE_DEVICE void prefetch(int64_t row) const {
    const Elements& starts = rows_.starts;
    if (row >= starts.space.count || starts.space.ndim > 1) return;
    const auto ask = [&](const Operand& operand, int64_t step) {
      if (step != sizeof(S)) return;
      const char* data = operand.data + row * operand.strides[0];
      PACE_NO_UNROLL
      for (int k = 0; k < kAhead; ++k) {
        const int column = (team_.member() + (k << members_log2_)) * kSize;
        if (column < width()) prefetch_line<Cache::kL2>(data + column * sizeof(S));
      }
    };
    ask(starts.x, rows_.line.x_step);
    ask(starts.grad, rows_.line.grad_step);
  }

  const StreamedRows& rows_;
  Team<T> team_;
  int members_log2_;
  char *x_, *grad_ = nullptr, *out_ = nullptr;
  int start_;  // the column of this thread's first pack
  int packs_;  // that this thread has
  bool x_packed_, grad_packed_, out_packed_;
};

template <class S>
StreamedRows streamed_rows(const Elements& starts, const Line& line, const StreamTiling& tiling) {
  return {starts, line, tiling, larger<int64_t>(line.width - kPackSize<S> + 1, 0)};
}

// Returns visit(S{}), with the type that a stream in arithmetic T stores this dtype as.
template <class T, class Visit>
auto with_streamed_type(pace_dtype dtype, Visit visit) {
  if constexpr (sizeof(T) == 8) {
    return visit(double{});
  } else {
    return with_stored_type<float>(dtype, visit);
  }
}

}  // namespace pace::cuda
