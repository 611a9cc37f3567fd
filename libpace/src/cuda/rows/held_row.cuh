// A contiguous row held in the registers of a group of threads: read once and written once.
// HeldRow is a Share of rows/passes.cuh.
#pragma once

#include "cuda/kernels.cuh"
#include "cuda/rows/group.cuh"

namespace pace::cuda {

// A kernel for rare tables serves both 16-bit dtypes, which costs it a few percent.
constexpr pace_dtype kAny16Bits = -1;
template <pace_dtype kDtype>
constexpr pace_dtype kCoarse = kDtype == PACE_FLOAT32 ? kDtype : kAny16Bits;
template <pace_dtype kDtype>
constexpr int kElementSize = kDtype == PACE_FLOAT32 ? 4 : 2;

// Returns visit(dtype), with the dtype as a compile-time constant.
template <class Visit>
auto with_held_dtype(pace_dtype dtype, Visit visit) {
  switch (pace_dtypes(dtype)) {
    case PACE_FLOAT32:
      return visit(Known<PACE_FLOAT32>{});
    case PACE_FLOAT16:
      return visit(Known<PACE_FLOAT16>{});
    case PACE_BFLOAT16:
      return visit(Known<PACE_BFLOAT16>{});
    case PACE_FLOAT64:
      break;
  }
  fail(PACE_ERROR_INTERNAL, "no kernel holds rows of %s", pace::name_of(dtype));
}

// Row r starts r steps into each array. grad or out may be null.
struct HeldRows {
  char *x, *grad, *out;
  int64_t x_step, grad_step, out_step;
  int count, width;
  pace_dtype dtype;
  RowTiling tiling;
};

// A row is cut into packs at the 16-byte boundaries of out, and the threads take them in turn, up
// to kSlots each. The first and the last pack can reach beyond the row. In such a ragged launch the
// last is dealt out first, so that only slot 0 needs masks.
template <pace_dtype kDtype, int kSlotCount, bool kHasGrad, bool kOwnBarrier = false>
class HeldRow {
 public:
  using S = std::conditional_t<kDtype == PACE_FLOAT32, float, uint16_t>;
  using T = float;
  static constexpr int kSize = kPackSize<S>, kSlots = kSlotCount;
  using Values = float[kSize];

  struct Span {
    int slot, column;
    bool whole;
  };

  PACE_DEVICE explicit HeldRow(const HeldRows& rows) : rows_(rows), group_(rows.tiling) {
    const RowTiling& tiling = rows.tiling;
    row_ = (blockIdx.x >> tiling.cluster_log2) * tiling.block_rows + group_.index();
    member_ = group_.member();
    prefetch(row_);
  }

  // How many columns before this thread's first row its packs start.
  PACE_DEVICE int first_lead() const { return lead_of(smaller(row_, rows_.count - 1)); }
  PACE_DEVICE int row_in_block() const { return group_.index(); }
  PACE_DEVICE bool is_first_member() const { return member_ == 0; }

  // Calls process() on each of this block's rows in turn. All its threads must come here.
  template <class Process>
  PACE_DEVICE void for_each_row(Process process) {
    PACE_NO_UNROLL
    for (int rounds = rows_.tiling.rounds; rounds > 0; --rounds, row_ += rows_.tiling.round_rows) {
      load();
      if (rounds > 1 && rows_.tiling.prefetches) prefetch(row_ + rows_.tiling.round_rows);
      process();
    }
  }

  template <bool, class Visit>
  PACE_DEVICE void each(bool, Visit visit) {
    recheck_slots();
    PACE_EACH(k, kSlots) {
      if (!has(k)) break;
      visit(span(k));
    }
  }

  // A pass in which compute(span, values) gives values that stay in registers.
  template <class Compute>
  PACE_DEVICE void keep(Values (&kept)[kSlots], Compute compute) {
    recheck_slots();
    PACE_EACH(k, kSlots) {
      if (has(k)) {
        compute(span(k), kept[k]);
      } else {
        // Left unset, or set any earlier, an empty slot would take registers beside the packs.
        PACE_EACH(e, kSize) asm volatile("mov.b32 %0, 0;" : "=f"(kept[k][e]));
      }
    }
  }

  template <class Op, int K>
  PACE_DEVICE void merge(float (&totals)[K]) {
    group_.template merge<Op>(totals);
  }

  template <class Op, bool, int K, class Add>
  PACE_DEVICE void fold(bool, float (&totals)[K], Add add) {
    PACE_EACH(k, K) totals[k] = Op::kIdentity;
    each<false>(false, [&](Span span) { add(span, totals); });
    merge<Op>(totals);
  }

  // It needs no masks, as x reads as -infinity beyond the row's ends.
  PACE_DEVICE float greatest() {
    float total[1] = {-kInfinity<float>};
    with_constant<S>(dtype(), [&](auto known) {
      uint32_t word = lowest_word(known.value);
      each<false>(false, [&](Span span) {
        PACE_EACH(w, 4) word = greater_elements(word, x_[span.slot].word[w], known.value);
      });
      Values values;
      widen<S>(Pack{{word}}, known.value, values);
      PACE_EACH(e, kSize / 4) total[0] = Greatest<float>::merge(total[0], values[e]);
    });
    merge<Greatest<float>>(total);
    return total[0];
  }

  PACE_DEVICE int width() const { return rows_.width; }
  PACE_DEVICE bool has_out() const { return !kHasGrad || rows_.out; }

  // It is read before the first merge, and so before anyone writes.
  PACE_DEVICE float first() const {
    Values values;
    widen<S>(pack_of<S>({*start_of(rows_.x, rows_.x_step)}), dtype(), values);
    return values[0];
  }

  PACE_DEVICE void read(Span span, Values& x) { widen_again(x_[span.slot], x); }
  PACE_DEVICE void read_grad(Span span, Values& grad) { widen_again(grad_[span.slot], grad); }
  PACE_DEVICE void read(Span span, Values& x, Values& grad) {
    read(span, x);
    read_grad(span, grad);
  }

  // A norm's weight or bias, which is contiguous, in float32 or in x's dtype.
  PACE_DEVICE void read(Span span, const Columns& vector, Values& values) const {
    if (kSize == 4 || vector.dtype == dtype()) {
      widen<S>(read_any(global<S>(vector.data) + span.column, live(span)), dtype(), values);
    } else {
      PACE_EACH(half, kSize / 4) {
        const Pack pack = read_any(global<float>(vector.data) + span.column + 4 * half,
                                   live(span) >> 4 * half & 15);
        PACE_EACH(e, 4) values[4 * half + e] = element_of<float>(pack, e);
      }
    }
  }

  PACE_DEVICE void write(Span span, const Values& values) const {
    const Pack pack = narrow<S>(values, dtype());
    if (span.whole) return store_pack(out_ + span.column, pack);
    scatter(out_ + span.column, 1, edge_, pack);
  }

  // A bit for each of the span's columns that is within the row.
  PACE_DEVICE uint32_t live(Span span) const { return span.slot == 0 ? edge_ : kWholePack<S>; }

 private:
  PACE_DEVICE pace_dtype dtype() const { return kDtype == kAny16Bits ? rows_.dtype : kDtype; }
  PACE_DEVICE bool has(int k) const { return left_ > k * rows_.tiling.members; }

  // The compiler would otherwise keep each slot's test and address from one pass to the next.
  PACE_DEVICE void recheck_slots() { asm volatile("" : "+r"(left_), "+r"(column_)); }

  PACE_DEVICE Span span(int k) const {
    if (k == 0) return {0, edge_column_, edge_ == kWholePack<S>};
    return {k, column_ + k * kSize * rows_.tiling.members, true};
  }

  // A thread whose row is past the end has no packs, but takes part in the merges.
  PACE_DEVICE S* start_of(char* array, int64_t step) const {
    return global<S>(array + smaller(row_, rows_.count - 1) * step);
  }

  PACE_DEVICE int lead_of(int row) const {
    const uint32_t address = has_out() ? uintptr_t(rows_.out) + row * rows_.out_step
                                       : uintptr_t(rows_.x) + row * rows_.x_step;
    return address % sizeof(Pack) / sizeof(S);
  }

  PACE_DEVICE void load() {
    int packs = uint32_t(rows_.width) / kSize;
    edge_column_ = column_ = member_ * kSize;
    edge_ = kWholePack<S>;
    if (rows_.tiling.ragged) {
      const int lead = lead_of(row_);
      packs = uint32_t(rows_.width + lead + kSize - 1) / kSize;
      column_ -= kSize + lead;
      edge_column_ = member_ == 0 ? (packs - 1) * kSize - lead : column_;
      if (member_ == 0) edge_ >>= edge_column_ + kSize - rows_.width;
      if (member_ == 1) edge_ &= edge_ << lead;
    }
    left_ = row_ < rows_.count ? packs - member_ : 0;
    out_ = kept_global(start_of(rows_.out, rows_.out_step));
    const S* x = kept_global(start_of(rows_.x, rows_.x_step));
    const S* grad = kHasGrad ? kept_global(start_of(rows_.grad, rows_.grad_step)) : x;
    const uint32_t lowest =
        with_constant<S>(dtype(), [](auto known) { return lowest_word(known.value); });
    // All loads are issued before any is waited for, and so the edge comes last.
    const auto load_slots = [&](auto read) {
      PACE_EACH(back, kSlots) {
        const int k = kSlots - 1 - back;
        x_[k] = has(k) ? read(x, span(k), lowest) : Pack{};
        if (kHasGrad) grad_[k] = has(k) ? read(grad, span(k), 0) : Pack{};
      }
    };
    const auto gathered = [&](const S* row, Span span, uint32_t filling) {
      return gather(row + span.column, 1, live(span), filling);
    };
    if (rows_.tiling.skewed) return load_slots(gathered);
    load_slots([&](const S* row, Span span, uint32_t filling) {
      return span.whole ? load_pack(row + span.column) : gathered(row, span, filling);
    });
  }

  template <class W>
  PACE_DEVICE static Pack read_any(const W* first, uint32_t live) {
    const bool whole = live == kWholePack<W> && uintptr_t(first) % sizeof(Pack) == 0;
    return whole ? load_pack(first) : gather(first, 1, live);
  }

  // Each pass widens again: the compiler would rather keep twice the registers.
  PACE_DEVICE void widen_again(Pack& pack, Values& values) const {
    if (sizeof(S) == 2) PACE_EACH(w, 4) asm volatile("" : "+r"(pack.word[w]));
    widen<S>(pack, dtype(), values);
  }

  // Keeps memory busy during other work. One thread asks for its block's share.
  PACE_DEVICE void prefetch(int row) const {
    if (threadIdx.x > 0 || row >= rows_.count) return;
    const int bytes = rows_.width * sizeof(S) >> rows_.tiling.cluster_log2;
    const int run = smaller(rows_.tiling.rows_per_block, rows_.count - row);
    const auto ask = [&](const char* array, int64_t step) {
      prefetch_range(array + row * step + group_.rank() * bytes,
                     step == bytes ? run * bytes : bytes);
    };
    ask(rows_.x, rows_.x_step);
    if (kHasGrad) ask(rows_.grad, rows_.grad_step);
  }

  const HeldRows& rows_;
  Group<kOwnBarrier> group_;
  int row_, member_;
  S* out_;
  int left_;                  // the packs from this thread's first to the row's end
  int column_, edge_column_;  // where slot 0 would start if no pack were moved, and where it does
  uint32_t edge_;             // slot 0's live columns
  Pack x_[kSlots], grad_[kSlots];
};

// The run of evenly spaced rows that begins with row `first`.
inline HeldRows held_rows(const Elements& starts, const Line& line, const RowTiling& tiling,
                          int64_t first = 0) {
  const auto start = [&](const Operand& operand) {
    return operand.data ? starts.space.address(operand, first) : nullptr;
  };
  return {start(starts.x),
          start(starts.grad),
          start(starts.out),
          starts.x.strides[0],
          starts.grad.strides[0],
          starts.out.strides[0],
          int(starts.space.width()),
          int(line.width),
          starts.dtype,
          tiling};
}

// Launches the kernel once for each such run.
template <class Function, class... Arguments>
void launch_held(const Launcher& launcher, Function* kernel, RowCapacity capacity,
                 const Choice& choice, const Elements& starts, const Line& line,
                 const Arguments&... arguments) {
  const RowTiling tiling =
      tile_rows(launcher.device_with_clusters(), starts, line, capacity, choice.shared_bytes);
  for (int64_t first = 0; first < starts.space.count; first += starts.space.width())
    launcher.launch(kernel, tiling.grid, held_rows(starts, line, tiling, first), arguments...);
}

}  // namespace pace::cuda
