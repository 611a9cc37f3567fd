// A contiguous row held in the registers of a group of threads: read once and written once.
#pragma once

#include "cuda/kernels.cuh"
#include "cuda/staging.cuh"

namespace pace::cuda {

// Row r starts r steps into x and out.
struct HeldRows {
  char *x, *out;
  int64_t x_step, out_step;
  int count, width;
  int group, rows_per_block, rounds;
};

// A row is cut into packs from its first 16-byte boundary in out, and its head wraps around to the
// end. So every row has equally many packs whatever its alignment, and only the last two can be
// ragged. A thread has kSlots of them, dealt out from the end, which puts those two in slot 0.
template <pace_dtype kDtype, int kSlots>
class RowShare {
 public:
  using S = std::conditional_t<kDtype == PACE_FLOAT32, float, uint16_t>;
  static constexpr int kSize = kPackSize<S>;
  using Values = float[kSize];

  PACE_DEVICE explicit RowShare(const HeldRows& rows) : rows_(rows) {
    const int place = threadIdx.x / rows.group;
    row_ = blockIdx.x * rows.rounds * rows.rows_per_block + place;
    start_ = (ceil_div(rows.width, kSize) - 1 - int(threadIdx.x - place * rows.group)) * kSize;
    prefetch(row_);
  }

  // Calls process(row) on each of this block's rows in turn. All its threads must come here.
  template <class Process>
  PACE_DEVICE void for_each(Process process) {
    PACE_NO_UNROLL
    for (int left = rows_.rounds; left > 0; --left, row_ += rows_.rows_per_block) {
      if (row_ >= rows_.count) row_ = 0, start_ = -1;  // it still takes part in the folds
      S* const out = global<S>(rows_.out + row_ * rows_.out_step);
      column_ = start_ + -uintptr_t(out) % sizeof(Pack) / sizeof(S);
      out_ = kept_global(out + column_);
      Loaded row{{*this}, {}, 0};
      const S* const x = global<S>(rows_.x + row_ * rows_.x_step);
      load(kept_global(x + column_), row.packs);
      row.leading = x;
      if (left > 1) prefetch(row_ + rows_.rows_per_block);
      process(row);
    }
  }

 private:
  // The Row of core/rows.h, over whatever Self::read(k, values) gives.
  template <class Self>
  struct Row {
    RowShare& share;

    template <class Op>
    PACE_DEVICE float fold(Op op) {
      float total = Op::kIdentity;
      each([&](int k, const Values& values) {
        const int live = share.rows_.width - share.start_;
        if (k > 0 || live >= kSize) {
          PACE_EACH(e, kSize) total = op.add(total, values[e]);
        } else {
          PACE_EACH(e, kSize - 1) total = e < live ? op.add(total, values[e]) : total;
        }
      });
      return share.template across_group<Op>(total);
    }

    template <class Finish>
    PACE_DEVICE void write(Finish finish, const Norm* norm) {
      each([&](int k, Values& y) {
        PACE_EACH(e, kSize) y[e] = finish(y[e]);
        if (norm) share.apply_columns(*norm, k, y);
        share.store(k, narrow<S>(y, kDtype));
      });
    }

    template <class Visit>
    PACE_DEVICE void each(Visit visit) {
      PACE_EACH(k, kSlots) {
        if (!share.has(k)) break;
        Values values;
        static_cast<Self*>(this)->read(k, values);
        visit(k, values);
      }
    }
  };

  struct Computed : Row<Computed> {
    Values slots[kSlots];

    PACE_DEVICE explicit Computed(RowShare& share) : Row<Computed>{share} {}

    PACE_DEVICE void read(int k, Values& values) const {
      PACE_EACH(e, kSize) values[e] = slots[k][e];
    }
  };

  struct Loaded : Row<Loaded> {
    Pack packs[kSlots];
    const S* leading;

    // Each pass widens again: the compiler would rather keep twice the registers.
    PACE_DEVICE void read(int k, Values& values) {
      if (sizeof(S) == 2) PACE_EACH(w, 4) asm volatile("" : "+r"(packs[k].word[w]));
      widen<S>(packs[k], kDtype, values);
    }

    using Row<Loaded>::fold;

#if __CUDA_ARCH__ >= 800
    // 16-bit numbers are compared in pairs, as they are stored. A ragged pack needs no mask,
    // because it is filled up from the row's own start.
    PACE_DEVICE float fold(Greatest<float> op) {
      if (sizeof(S) == 4) return Row<Loaded>::fold(op);
      uint32_t pair = narrow_pair(op.kIdentity, op.kIdentity, kDtype);
      PACE_EACH(k, kSlots) {
        if (!this->share.has(k)) break;
        PACE_EACH(w, 4) {
          if (kDtype == PACE_FLOAT16)
            asm("max.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(packs[k].word[w]));
          if (kDtype == PACE_BFLOAT16)
            asm("max.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(packs[k].word[w]));
        }
      }
      const float greatest = op.merge(from_16_bits(pair, kDtype), from_16_bits(pair >> 16, kDtype));
      return this->share.template across_group<Greatest<float>>(greatest);
    }
#endif

    // It is read before the first fold, and so before anyone writes.
    PACE_DEVICE float first() const {
      Values values;
      widen<S>(pack_of<S>({*leading}), kDtype, values);
      return values[0];
    }

    template <class Map>
    PACE_DEVICE Computed mapped(Map map) {
      Computed result(this->share);
      PACE_EACH(k, kSlots) {
        if (this->share.has(k)) {
          read(k, result.slots[k]);
          map(result.slots[k]);
        } else {
          // Left unset, or set any earlier, an empty slot would take registers beside the packs.
          PACE_EACH(e, kSize) asm volatile("mov.b32 %0, 0;" : "=f"(result.slots[k][e]));
        }
      }
      return result;
    }
  };

  // Pointers below are to where slot 0's pack starts, and other slots lie this far before it.
  PACE_DEVICE int back(int k) const { return k * rows_.group * kSize; }
  PACE_DEVICE bool has(int k) const { return start_ >= back(k); }
  PACE_DEVICE bool is_ragged(int k) const { return k == 0 && column_ + kSize > rows_.width; }

  template <class W>
  PACE_DEVICE W& element(W* slot_zero, int k, int e) const {
    if (k > 0) return (slot_zero - back(k))[e];
    return (column_ + e < rows_.width ? slot_zero : slot_zero - rows_.width)[e];
  }

  template <class Op>
  PACE_DEVICE static float across_lanes(float value, int lanes) {
    PACE_UNROLL
    for (int reach = 1; reach < kWarp; reach *= 2) {
      if (reach > 1 && reach >= lanes) break;
      value = Op::merge(value, __shfl_xor_sync(kAllLanes, value, reach));
    }
    return value;
  }

  template <class Op>
  PACE_DEVICE float across_group(float value) {
    value = across_lanes<Op>(value, rows_.group);
    if (rows_.group <= kWarp) return value;
    // A group of several warps has its block to itself.
    const int warps = rows_.group / kWarp, lanes = 1 << bit_width(warps - 1);
    const int source = threadIdx.x & (lanes - 1);
    auto* const scratch = reinterpret_cast<float*>(shared_memory());  // kFoldScratchBytes
    turn_ ^= kResidentThreads / kWarp;
    if (threadIdx.x % kWarp == 0) scratch[turn_ + threadIdx.x / kWarp] = value;
    __syncthreads();
    return across_lanes<Op>(source < warps ? scratch[turn_ + source] : Op::kIdentity, lanes);
  }

  // One pack of a vector that runs beside the row, from element `skip` of slot k on.
  template <class W>
  PACE_DEVICE Pack gather(const W* vector, int k, int skip = 0) const {
    W elements[kPackSize<W>];
    PACE_EACH(e, kPackSize<W>) elements[e] = element(vector, k, skip + e);
    return pack_of(elements);
  }

  template <class W>
  PACE_DEVICE Pack read_pack(const char* data, int k, int skip = 0) const {
    const W* vector = global<W>(const_cast<char*>(data)) + column_;
    if (is_ragged(k) || uintptr_t(vector) % sizeof(Pack)) return gather(vector, k, skip);
    return load_pack(vector - back(k) + skip);
  }

  PACE_DEVICE void read_columns(const Columns& columns, int k, Values& values) const {
    if (kDtype == PACE_FLOAT32 || columns.dtype == kDtype)
      return widen<S>(read_pack<S>(columns.data, k), kDtype, values);
    if constexpr (kDtype != PACE_FLOAT32) {
      PACE_EACH(half, 2) {
        const Pack pack = read_pack<float>(columns.data, k, 4 * half);
        PACE_EACH(e, 4) values[4 * half + e] = element_of<float>(pack, e);
      }
    }
  }

  PACE_DEVICE void apply_columns(const Norm& norm, int k, Values& y) const {
    Values columns;
    if (norm.weight.data) {
      read_columns(norm.weight, k, columns);
      PACE_EACH(e, kSize) y[e] *= columns[e];
    }
    if (norm.bias.data) {
      read_columns(norm.bias, k, columns);
      PACE_EACH(e, kSize) y[e] += columns[e];
    }
  }

  // All loads are issued before any is waited for.
  PACE_DEVICE void load(const S* x, Pack (&packs)[kSlots]) const {
    if (uintptr_t(x) % sizeof(Pack)) {
      PACE_EACH(k, kSlots) packs[k] = has(k) ? gather(x, k) : Pack{};
      return;
    }
    PACE_EACH(k, kSlots)
    packs[k] = has(k) && !is_ragged(k) ? load_pack(x - back(k)) : Pack{};
    if (has(0) && is_ragged(0)) packs[0] = gather(x, 0);
  }

  PACE_DEVICE void store(int k, const Pack& pack) const {
    if (!is_ragged(k)) {
      store_pack(out_ - back(k), pack);
      return;
    }
    PACE_EACH(e, kSize) {
      if (start_ + e < rows_.width) element(out_, 0, e) = element_of<S>(pack, e);
    }
  }

  // Keeps memory busy during other work. One thread asks for the whole block.
  PACE_DEVICE void prefetch(int row) const {
    const int bytes = rows_.width * sizeof(S);
    if (threadIdx.x > 0 || row >= rows_.count) return;
    const int run = rows_.x_step == bytes ? smaller(rows_.rows_per_block, rows_.count - row) : 1;
    prefetch_range(rows_.x + row * rows_.x_step, run * bytes);
  }

  const HeldRows& rows_;
  S* out_;
  int row_, turn_ = 0;
  int start_;   // of slot 0's pack, counted from the head's end; negative if there is none
  int column_;  // the same, counted from the row's start
};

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

// Launches the kernel once for each run of evenly spaced rows.
template <class Function, class... Arguments>
void launch_held(const Launcher& launcher, Function* kernel, RowCapacity capacity,
                 const Choice& choice, const Elements& starts, const Line& line,
                 const Arguments&... arguments) {
  const Space& space = starts.space;
  const RowTiling tiling = tile_rows(launcher.device(), choice.shared_bytes, int(space.width()),
                                     int(line.width), kPackBytes / size_of(starts.dtype), capacity);
  for (int64_t first = 0; first < space.count; first += space.width()) {
    const HeldRows rows{space.address(starts.x, first),
                        space.address(starts.out, first),
                        starts.x.strides[0],
                        starts.out.strides[0],
                        int(space.width()),
                        int(line.width),
                        tiling.group,
                        tiling.grid.threads / tiling.group,
                        tiling.rounds};
    launcher.launch(kernel, tiling.grid, rows, arguments...);
  }
}

}  // namespace pace::cuda
