// A contiguous row held in the registers of a group of threads: read once and written once.
#pragma once

#include "cuda/kernels.cuh"
#include "cuda/pack.cuh"

namespace pace::cuda {

template <class S>
constexpr int kMostSlots = sizeof(S) == 2 ? 5 : 8;

// The largest block's warps, twice: folds take turns, so that one barrier a fold is enough.
constexpr int kFoldScratchBytes = 2 * kMostRowThreads / kWarp * sizeof(float);

struct HeldRows {
  Elements starts;
  int width, group, slots, rounds;
  bool prefetch;
};

// A row is cut into packs from its first 16-byte boundary in out, and its head wraps around to the
// end. So every row has equally many packs whatever its alignment, and only the last two can be
// ragged. Packs are dealt out from the end, which puts those two in slot 0.
template <class S>
class HeldRow {
 public:
  static constexpr int kSize = kPackSize<S>, kSlots = kMostSlots<S>;

  PACE_DEVICE HeldRow(const HeldRows& rows, float* scratch) : rows_(rows), scratch_(scratch) {}

  // Calls process() on each of this block's rows in turn. All its threads must come here.
  template <class Process>
  PACE_DEVICE void for_each(Process process) {
    const Elements& starts = rows_.starts;
    const int per_block = blockDim.x / rows_.group;
    int64_t row = int64_t(blockIdx.x) * rows_.rounds * per_block + threadIdx.x / rows_.group;
    const int last_start = (ceil_div(rows_.width, kSize) - 1 - threadIdx.x % rows_.group) * kSize;
    PACE_NO_UNROLL
    for (int round = 1; round <= rows_.rounds; ++round, row += per_block) {
      const int64_t safe_row = smaller(row, starts.space.count - 1);
      x_ = reinterpret_cast<const S*>(starts.space.address(starts.x, safe_row));
      out_ = reinterpret_cast<S*>(starts.space.address(starts.out, safe_row));
      head_ = -uintptr_t(out_) % sizeof(Pack) / sizeof(S);
      start_ = row == safe_row ? last_start : -1;
      load();
      if (rows_.prefetch && round < rows_.rounds && row + per_block < starts.space.count) {
        prefetch(reinterpret_cast<const S*>(starts.space.address(starts.x, row + per_block)));
      }
      process();
    }
  }

  // It is read before the first fold, and so before anyone writes.
  PACE_DEVICE float first() const {
    return pace::load<float>(reinterpret_cast<const char*>(x_), rows_.starts.dtype);
  }

  template <class Op>
  PACE_DEVICE float fold(Op op) {
    float total = Op::kIdentity;
    each_slot([&](int k) {
      float partial = Op::kIdentity;
      if (k == 0 && start(0) + kSize > rows_.width) {
        PACE_EACH(e, kSize)
        partial = start(0) + e < rows_.width ? op.add(partial, values_[0][e]) : partial;
      } else {
        PACE_EACH(e, kSize) partial = op.add(partial, values_[k][e]);
      }
      total = Op::merge(total, partial);
    });
    total = across_lanes<Op>(total, rows_.group);
    if (rows_.group <= kWarp) return total;

    const int warp = threadIdx.x / kWarp, warps = rows_.group / kWarp;
    const int lanes = 1 << bit_width(warps - 1), source = threadIdx.x & (lanes - 1);
    turn_ ^= kMostRowThreads / kWarp;
    if (threadIdx.x % kWarp == 0) scratch_[turn_ + warp] = total;
    __syncthreads();
    const int first_warp = warp - warp % warps;
    return across_lanes<Op>(source < warps ? scratch_[turn_ + first_warp + source] : Op::kIdentity,
                            lanes);
  }

  template <class Map>
  PACE_DEVICE HeldRow& mapped(Map map) {
    each_slot([&](int k) { map(values_[k]); });
    return *this;
  }

  PACE_DEVICE void write(float scale, const Norm* norm) {
    each_slot([&](int k) {
      float y[kSize], column[kSize];
      PACE_EACH(e, kSize) y[e] = values_[k][e] * scale;
      if (norm && norm->weight.data) {
        read_columns(norm->weight, k, column);
        PACE_EACH(e, kSize) y[e] *= column[e];
      }
      if (norm && norm->bias.data) {
        read_columns(norm->bias, k, column);
        PACE_EACH(e, kSize) y[e] += column[e];
      }
      const Pack pack = narrow<S>(y, rows_.starts.dtype);
      if (!is_ragged(k)) {
        *reinterpret_cast<Pack*>(out_ + head_ + start(k)) = pack;
        return;
      }
      PACE_EACH(e, kSize) {
        if (start(k) + e < rows_.width) out_[wrapped(start(k) + e)] = element_of<S>(pack, e);
      }
    });
  }

 private:
  // Where a slot's pack starts, counted from the head's end; negative if the slot is empty.
  PACE_DEVICE int start(int k) const { return start_ - k * rows_.group * kSize; }
  PACE_DEVICE bool is_ragged(int k) const {
    return k == 0 && head_ + start(0) + kSize > rows_.width;
  }
  PACE_DEVICE int wrapped(int position) const {
    return head_ + position - (head_ + position < rows_.width ? 0 : rows_.width);
  }

  template <class Visit>
  PACE_DEVICE void each_slot(Visit visit) const {
    PACE_EACH(k, kSlots) {
      if (start(k) >= 0) visit(k);
    }
  }

  template <class Op>
  PACE_DEVICE static float across_lanes(float value, int lanes) {
    PACE_UNROLL
    for (int reach = 1; reach < kWarp; reach *= 2) {
      if (reach < lanes) value = Op::merge(value, __shfl_xor_sync(kAllLanes, value, reach));
    }
    return value;
  }

  // One pack of a vector that runs beside the row, from element `skip` of slot k on.
  template <class W>
  PACE_DEVICE Pack read_pack(const W* vector, int k, int skip = 0) const {
    const W* address = vector + head_ + start(k) + skip;
    if (!is_ragged(k) && uintptr_t(address) % sizeof(Pack) == 0)
      return *reinterpret_cast<const Pack*>(address);
    W elements[kPackSize<W>];
    PACE_EACH(e, kPackSize<W>)
    elements[e] = k == 0 ? vector[wrapped(start(0) + skip + e)] : address[e];
    return pack_of(elements);
  }

  PACE_DEVICE void read_columns(const Columns& columns, int k, float (&values)[kSize]) const {
    if (sizeof(S) == 4 || columns.dtype != PACE_FLOAT32) {
      return widen<S>(read_pack(reinterpret_cast<const S*>(columns.data), k), columns.dtype,
                      values);
    }
    if constexpr (sizeof(S) == 2) {
      PACE_EACH(half, kSize / 4) {
        const Pack pack = read_pack(reinterpret_cast<const float*>(columns.data), k, 4 * half);
        PACE_EACH(e, 4) values[4 * half + e] = element_of<float>(pack, e);
      }
    }
  }

  PACE_DEVICE void load() {
    Pack packs[kSlots] = {};
    each_slot([&](int k) { packs[k] = read_pack(x_, k); });
    with_constant<S>(rows_.starts.dtype, [&](auto known) {
      PACE_EACH(k, kSlots) widen<S>(packs[k], known.value, values_[k]);
    });
  }

  // Keeps memory busy while this row is being worked on.
  PACE_DEVICE void prefetch(const S* next) const {
    each_slot([&](int k) { prefetch_to_l2(next + start(k)); });
  }

  const HeldRows& rows_;
  float* scratch_;
  int turn_ = 0;
  const S* x_;
  S* out_;
  int head_, start_;
  float values_[kSlots][kSize];
};

// Calls launch(S{}, rows, grid) and returns true, if these rows can be held.
template <class Launch>
bool with_held_rows(const Device& device, const Elements& starts, const Line& line, int table_bytes,
                    Launch launch) {
  const int size = size_of(starts.dtype);
  const int shared_bytes = kFoldScratchBytes + table_bytes;
  if (line.x_step != size || line.out_step != size || !is_aligned(starts) ||
      shared_bytes > device.shared_bytes_per_block) {
    return false;
  }
  return with_stored_type<float>(starts.dtype, [&](auto stored) {
    using S = decltype(stored);
    const int64_t packs = ceil_div<int64_t>(line.width, kPackSize<S>);
    if (line.width < 2 * kPackSize<S> || packs > kMostRowThreads * kMostSlots<S>) return false;
    const RowTiling tiling =
        tile_rows(device, shared_bytes, starts.space.count, int(packs), kMostSlots<S>);
    launch(stored,
           HeldRows{starts, int(line.width), tiling.group, tiling.slots, tiling.rounds,
                    tiling.prefetch},
           tiling.grid);
    return true;
  });
}

}  // namespace pace::cuda
