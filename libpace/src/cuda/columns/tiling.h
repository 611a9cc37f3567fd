// How the kernels for tables with columns share out their work, as pure functions of the device
// and the call. Each stages the words of some columns in "slots": one slot is a column's pieces,
// and neighbouring slots lie in different banks of shared memory.
#pragma once

#include <numeric>

#include "core/columns.h"
#include "cuda/tuning.h"

namespace pace::cuda {

// A kernel that cannot do the work has a grid of no blocks.
struct ColumnGrid {
  Grid grid{};
  int slots = 0;
  bool pays = true;  // whether staging is worth it
};

template <class T>
PACE_HD int slot_bytes(const PlanRef<T>& plan) {
  return plan.layout.pieces * plan.words_per_piece() * int(sizeof(Word<T>));
}

template <class T>
int staged_column_bytes(const PlanRef<T>& plan, int64_t slots) {
  return int(smaller<int64_t>(plan.layout.words_offset + slots * slot_bytes(plan), 1 << 30));
}

inline int log2_below(int64_t count) {
  return bit_width(uint32_t(clamp<int64_t>(count, 1, 1 << 30))) - 1;
}
inline int log2_above(int64_t count) { return count > 1 ? log2_below(count - 1) + 1 : 0; }

inline int resident_blocks(const Device& device, const Grid& grid) {
  const int fitting =
      device.shared_bytes_per_multiprocessor / (grid.shared_bytes + kReservedSharedBytes);
  return device.multiprocessors * clamp(fitting, 1, kResidentThreads / grid.threads);
}

// Whether every element of the arrays lies on a multiple of its size.
inline bool has_aligned_elements(const Elements& part, const ColumnSteps& steps) {
  uintptr_t bits = steps.x | steps.gate | steps.out;
  for (const Operand* operand : {&part.x, &part.gate, &part.out}) {
    bits |= uintptr_t(operand->data);
    for (int d = 0; d < part.space.ndim; ++d) bits |= operand->strides[d];
  }
  return bits % size_of(part.dtype) == 0;
}

// ---- A column for each index along an axis of contiguous arrays ----

// The arrays are cut into lines of `period` elements, which all have the same pattern of columns.
// A block takes one tile of a line's packs, in `lines` lines.
struct ChannelTiling : ColumnGrid {
  int64_t count, period, inner;  // `inner` neighbouring elements share a column
  int tiles, tile_log2, lines;
  bool by_element;  // a slot for each element of the tile, or else copies of each of its columns
};

constexpr int kChannelThreads = 512;

// The elements that share a column in a contiguous array, or 0 if it is not one.
inline int64_t contiguous_inner(const Elements& part, const Operand& operand, int64_t step,
                                int columns) {
  const int64_t size = size_of(part.dtype), inner = step / size, width = part.space.width();
  const int64_t* strides = operand.strides;
  if (uintptr_t(operand.data) % kPackBytes || inner < 1 || step % size) return 0;
  if (part.space.ndim == 1 && inner == 1) return width == 1 || strides[0] == columns * size;
  const bool fits = part.space.ndim == 1 || (part.space.ndim == 2 && strides[1] == columns * step);
  return fits && strides[0] == size && width == inner ? inner : 0;
}

inline ChannelTiling tile_channels(const Device& device, const PlanRef<float>& plan,
                                   const Elements& part, const ColumnSteps& steps) {
  ChannelTiling tiling{};
  const int64_t inner = contiguous_inner(part, part.x, steps.x, steps.count);
  if (!inner || inner != contiguous_inner(part, part.out, steps.out, steps.count) ||
      (part.gate.data && inner != contiguous_inner(part, part.gate, steps.gate, steps.count))) {
    return tiling;
  }
  const int size = size_of(part.dtype), pack_size = kPackBytes / size;
  const int affordable = larger((32 << 10) / slot_bytes(plan), 1);  // slots
  tiling.count = part.space.count * steps.count;
  tiling.inner = inner;
  tiling.period = std::lcm(inner * steps.count, int64_t{pack_size});
  tiling.by_element = inner < 4 * pack_size;
  const int64_t widest =
      tiling.by_element ? affordable : (affordable / kMostWordCopies - 2) * inner;
  tiling.tile_log2 = clamp(log2_below(widest / pack_size), 3, 13);
  // Lines are joined until they are whole tiles, while enough of them are left.
  while (tiling.period % (pack_size << tiling.tile_log2) && tiling.count / tiling.period >= 512)
    tiling.period *= 2;
  tiling.tile_log2 = smaller(tiling.tile_log2, log2_above(tiling.period / pack_size));
  const int tile = pack_size << tiling.tile_log2;
  tiling.slots = tiling.by_element ? tile : kMostWordCopies * int((tile - 1) / inner + 2);

  const int64_t tiles = ceil_div<int64_t>(tiling.period, tile);
  const int64_t all_lines = ceil_div(tiling.count, tiling.period);
  Grid grid{0, kChannelThreads, staged_column_bytes(plan, tiling.slots)};
  // A block lives long enough to pay for its staging, unless that leaves the GPU idle.
  const int64_t least = ceil_div(kChannelThreads, 1 << tiling.tile_log2);
  const int64_t paying = ceil_div<int64_t>(5 * int64_t(grid.shared_bytes), tile * size);
  const int64_t filling = all_lines * tiles / resident_blocks(device, grid);
  const int64_t wanted = round_up(clamp<int64_t>(filling, 1, paying), least);
  // A block's offsets must fit in 31 bits.
  const int64_t most = smaller(wanted, (1 << 30) / (tiling.period * size) + 1);
  tiling.lines =
      int(round_up(ceil_div(all_lines, ceil_div(all_lines, most)), most == wanted ? least : 1));
  const int64_t blocks = tiles * ceil_div<int64_t>(all_lines, tiling.lines);
  if (blocks > INT32_MAX) return tiling;
  tiling.tiles = int(tiles);
  tiling.pays = 2 * smaller<int64_t>(tiling.lines, all_lines) * tile * size >= grid.shared_bytes;
  grid.blocks = int(blocks);
  tiling.grid = grid;
  return tiling;
}

// ---- Vector values ----

constexpr int kValueBatch = 4;  // positions that a lane takes at once

// Blocks that stage every column, for `warps` warps' worth of work.
template <class T>
ColumnGrid tile_all_columns(const Device& device, const PlanRef<T>& plan, int slots, int64_t warps,
                            int64_t data_bytes) {
  const int bytes = staged_column_bytes(plan, slots);
  Grid grid{0, bytes > device.shared_bytes_per_multiprocessor / 5 ? 1024 : 256, bytes};
  const int64_t paying = larger<int64_t>(data_bytes / (8 * int64_t(bytes)), 1);
  const int resident = resident_blocks(device, grid);
  const int64_t wanted = round_up<int64_t>(smaller<int64_t>(paying, 1 << 20), resident);
  grid.blocks = int(smaller(ceil_div<int64_t>(warps, grid.threads / kWarp), wanted));
  return {grid, slots, 2 * data_bytes >= int64_t(grid.blocks) * bytes};
}

template <class T>
ColumnGrid tile_values(const Device& device, const PlanRef<T>& plan, const Elements& part,
                       const ColumnSteps& steps) {
  const int size = size_of(part.dtype), columns = steps.count;
  const bool is_contiguous = part.space.ndim == 1 && (steps.out == size || columns == 1) &&
                             (part.out.strides[0] == columns * size || part.space.count == 1);
  if (!is_contiguous || part.gate.data || columns > 1 << 12) return {};
  // With a multiple of eight slots, the lanes that share an access never share a bank.
  const int apart = std::lcm(columns, kMostWordCopies);
  const bool fits =
      staged_column_bytes(plan, apart) <= smaller(device.shared_bytes_per_block, 72 << 10);
  return tile_all_columns(device, plan, fits ? apart : columns,
                          ceil_div<int64_t>(part.space.count, kWarp * kValueBatch),
                          part.space.count * columns * size);
}

// log2 of the lanes that share one position's sum over the columns.
inline int summing_lanes_log2(int columns) { return smaller(log2_below(columns / 8), 5); }

inline int64_t summing_warps(const Elements& part, int columns) {
  return ceil_div<int64_t>(part.space.count << summing_lanes_log2(columns), kWarp * kValueBatch);
}

// A position's 16-bit values are at most kMostWordCopies packs, each of which has a lane.
constexpr int kValuePackSlots = kMostWordCopies * kPackBytes / 2;

// The positions that a lane takes at once. Their gradients need more registers.
PACE_HD constexpr int pack_batch(bool sums) { return sums ? 2 : 4; }

inline int pack_lanes_log2(int columns) { return log2_above(columns * 2 / kPackBytes); }

template <class T>
ColumnGrid tile_value_packs(const Device& device, const PlanRef<T>& plan, const Elements& part,
                            const ColumnSteps& steps) {
  const Operand& wide = steps.sums_out ? part.gate : part.out;
  const bool is_packed =
      (steps.sums_out ? steps.gate : steps.out) == 2 &&
      (uintptr_t(wide.data) | wide.strides[0] | 2 * steps.count) % kPackBytes == 0;
  if (size_of(part.dtype) != 2 || !is_packed || part.space.ndim > 1 ||
      steps.count > kValuePackSlots || bool(part.gate.data) != steps.sums_out)
    return {};
  // The kernel counts in 32 bits.
  if (part.space.count > 1 << 29) return {};
  for (const Operand* operand : {&part.x, &part.gate, &part.out})
    if (operand->strides[0] != int(operand->strides[0])) return {};
  const int64_t lanes = part.space.count << pack_lanes_log2(steps.count);
  return tile_all_columns(device, plan, kValuePackSlots,
                          ceil_div<int64_t>(lanes, kWarp * pack_batch(steps.sums_out)),
                          part.space.count * steps.count * 2);
}

// ---- Any layout, and coefficient gradients ----

// Each thread keeps to one column. A block takes 2^columns_log2 neighbouring columns, and one chunk
// of the positions after another.
struct SweepTiling : ColumnGrid {
  int columns_log2, tiles;
  int64_t chunk;
};

constexpr int kSweepBatch = 8;

// With `is_staged`, each thread has sums of its own in shared memory.
template <class T>
SweepTiling tile_sweep(const Device& device, const PlanRef<T>& plan, const Elements& part,
                       const ColumnSteps& steps, bool is_staged, bool is_ordered) {
  SweepTiling tiling{};
  // Unstaged sums are added in a fixed order only if each column has a single thread.
  const bool one_thread_each = is_ordered && !is_staged;
  const bool abreast = steps.shares_x || steps.are_abreast(part);
  tiling.columns_log2 = one_thread_each ? 5 : abreast ? smaller(log2_above(steps.count), 5) : 0;
  tiling.slots = larger(1 << tiling.columns_log2, kMostWordCopies);
  Grid grid{0, one_thread_each ? kWarp : abreast ? 256 : 64};
  if (is_staged) {
    const int64_t own = int64_t(plan.layout.pieces) * sizeof(Word<T>) *
                        SumsLayout<T>{plan.layout.degree, plan.order - 1}.words_per_piece();
    const auto bytes = [&] { return staged_column_bytes(plan, tiling.slots) + grid.threads * own; };
    while (grid.threads > kWarp && 2 * bytes() > device.shared_bytes_per_block) grid.threads /= 2;
    grid.shared_bytes = int(smaller<int64_t>(bytes(), 1 << 30));
  }
  tiling.tiles = ceil_div(steps.count, 1 << tiling.columns_log2);
  const int64_t step = (grid.threads >> tiling.columns_log2) * kSweepBatch;
  const int64_t wanted = ceil_div(6 * resident_blocks(device, grid), tiling.tiles);
  const int64_t rounds = ceil_div(part.space.count, wanted * step);
  tiling.chunk =
      step * clamp<int64_t>(rounds, is_staged ? 4 : 1, kMostTermsPerPartialSum / kSweepBatch);
  const int64_t chunks = is_ordered ? 1 : ceil_div(part.space.count, tiling.chunk);
  grid.blocks = tiling.tiles * int(smaller<int64_t>(chunks, INT32_MAX / tiling.tiles));
  tiling.grid = grid;
  tiling.pays = part.space.count >= 16;
  return tiling;
}

}  // namespace pace::cuda
