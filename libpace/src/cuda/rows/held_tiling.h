// How rows that are held in registers are shared among threads and blocks.
#pragma once

#include "cuda/rows/tiling.h"

namespace pace::cuda {

constexpr int kGroupScratchBytes =
    2 * kMostRowSums * (kResidentThreads / kWarp + kMostClusterBlocks) * sizeof(float) + 16;

// What a kernel's registers can hold: so many threads a multiprocessor, with so many packs each.
struct RowCapacity {
  int threads, slots;
  enum { kNever, kIfNeeded, kIfQuicker } clusters;
};

constexpr RowCapacity kNormCapacity{kResidentThreads, 5, RowCapacity::kIfNeeded};

constexpr RowCapacity norm_backward_capacity(int element_size) {
  return {kResidentThreads, element_size > 2 ? 4 : 3, RowCapacity::kNever};
}

// The builds of the held softmax. kLong takes more packs a thread, which suits some widths.
enum class HeldSoftmax { kGrid, kLong, kBackward, kAnyExp };

// Softmax keeps a float for each element, so 16-bit x takes more registers for a pack.
constexpr RowCapacity softmax_capacity(int element_size, HeldSoftmax build) {
  const auto capacity = [&](int wide_slots, int narrow_threads, int narrow_slots) {
    return element_size > 2 ? RowCapacity{kResidentThreads, wide_slots, RowCapacity::kIfQuicker}
                            : RowCapacity{narrow_threads, narrow_slots, RowCapacity::kIfQuicker};
  };
  switch (build) {
    case HeldSoftmax::kGrid:
      return capacity(5, 896, 5);
    case HeldSoftmax::kLong:
      return capacity(8, 768, 6);
    case HeldSoftmax::kBackward:
      return capacity(4, 768, 4);
    case HeldSoftmax::kAnyExp:
      return capacity(5, 768, 5);
  }
  __builtin_unreachable();
}

// A held row is shared by a group of threads in each block of a cluster. A group is a power of two
// within a warp, or else whole warps. A block takes several rows in turn, its rounds.
struct RowTiling {
  Grid grid;
  int group, members;      // a row's threads in one block, and in all
  uint32_t group_inverse;  // 2^20 / group, rounded up
  int cluster_log2;
  int rows_per_block, rounds;
  int block_rows, round_rows;  // from one block's rows to the next's, and from one round's
  bool ragged;                 // a row can start or end within a pack of out
  bool skewed;                 // an input's packs are not aligned where out's are
  bool prefetches;             // each round asks the L2 cache for the next one's rows
};

// The bits in which the addresses of these rows differ from a multiple of 16 bytes.
inline uintptr_t misalignment(const Elements& starts, const Operand& rows,
                              const Operand& from = {}) {
  uintptr_t bits = uintptr_t(rows.data) - uintptr_t(from.data);
  for (int d = 0; d < starts.space.ndim && starts.space.count > 1; ++d)
    bits |= rows.strides[d] - from.strides[d];
  return rows.data ? bits % kPackBytes : 0;
}

inline const Operand& leader_of(const Elements& starts) {
  return starts.out.data ? starts.out : starts.x;
}

inline bool is_ragged(const Elements& starts, const Line& line) {
  return misalignment(starts, leader_of(starts)) || line.width * size_of(starts.dtype) % kPackBytes;
}

// The most packs that any of these rows touches.
inline int64_t packs_per_row(const Elements& starts, const Line& line) {
  const int size = size_of(starts.dtype), bits = int(misalignment(starts, leader_of(starts)));
  const int most_lead_bytes = bits ? kPackBytes - (bits & -bits) : 0;
  return ceil_div<int64_t>(line.width * size + most_lead_bytes, kPackBytes);
}

// A group of at least so many threads.
inline int group_for(int threads) {
  return threads <= kWarp ? 1 << bit_width(larger(threads, 2) - 1) : round_up(threads, kWarp);
}

// The threads that each row can have if the rows are too few to fill the GPU.
inline int spare_threads(const Device& device, const Elements& starts, int packs) {
  return smaller(device.multiprocessors * kResidentThreads / 2 / int(starts.space.width()), packs);
}

// One way to hold a row, and roughly the instruction slots that it takes.
struct RowSplit {
  int cluster = 0, group = 0;
  float cost = INFINITY;
};

// The cheapest way. Its group is 0 if the row cannot be held.
inline RowSplit split_row(const Device& device, int64_t rows, int64_t packs, RowCapacity capacity) {
  const int most_blocks =
      device.has_clusters && capacity.clusters != RowCapacity::kNever ? kMostClusterBlocks : 1;
  RowSplit best;
  for (int cluster = 1; cluster <= most_blocks; cluster *= 2) {
    const int64_t threads = ceil_div<int64_t>(packs, cluster * capacity.slots);
    if (threads > capacity.threads) continue;
    if (cluster > 1 && threads <= 2 * kWarp) break;
    const int group = group_for(int(threads)), blocks = capacity.threads / group;
    // With a multiprocessor for each block, the fewest blocks are quickest.
    if (rows * cluster <= device.multiprocessors) return {cluster, group, float(cluster)};
    // A thread has fixed costs for each row, and more warps and blocks cover more of the waiting.
    const float instructions = cluster * group * (cluster > 1 ? 360 : 260) + 210.0f * packs;
    const float cost = instructions * (1 + 320.0f / (blocks * group)) * (1 + 0.15f / blocks);
    if (cost < best.cost) best = {cluster, group, cost};
    if (capacity.clusters == RowCapacity::kIfNeeded && (cluster == 1 || blocks > 1)) break;
  }
  return best;
}

// The fields that follow from a row's group, and from the threads that a block may have.
inline RowTiling group_rows(const Elements& starts, const Line& line, int group,
                            int block_threads) {
  RowTiling tiling{};
  tiling.members = tiling.group = group;
  tiling.group_inverse = ceil_div(1 << 20, tiling.group);
  tiling.rows_per_block = larger(block_threads / tiling.group, 1);
  tiling.grid.threads = tiling.rows_per_block * tiling.group;
  tiling.ragged = is_ragged(starts, line);
  tiling.skewed = misalignment(starts, starts.x, leader_of(starts)) ||
                  misalignment(starts, starts.grad, leader_of(starts));
  return tiling;
}

inline RowTiling tile_rows(const Device& device, const Elements& starts, const Line& line,
                           RowCapacity capacity, int shared_bytes) {
  const int packs = int(packs_per_row(starts, line)), rows = int(starts.space.width());
  RowSplit split = split_row(device, rows, packs, capacity);
  // Few rows are spread over more threads, and very few over more blocks.
  while (device.has_clusters && split.cluster < kMostClusterBlocks &&
         4 * split.cluster * rows <= device.multiprocessors &&
         packs > split.cluster * kResidentThreads) {
    split.cluster *= 2;
  }
  const int wanted = larger(ceil_div(packs, capacity.slots), spare_threads(device, starts, packs));
  const int cluster = split.cluster;
  const int group = group_for(smaller(ceil_div(wanted, cluster), capacity.threads));

  // Small groups share a block, and with it a staged table.
  const int fitting =
      larger(device.shared_bytes_per_multiprocessor / (shared_bytes + kReservedSharedBytes), 1);
  const int block_threads = larger(128, capacity.threads / fitting / kWarp * kWarp);
  RowTiling tiling = group_rows(starts, line, group, cluster > 1 ? 0 : block_threads);
  tiling.members *= cluster;
  tiling.cluster_log2 = bit_width(cluster - 1);

  // A block lives just long enough to pay for its staging: until it has read as many bytes of
  // float32, or twice as many of a 16-bit dtype. Large ones are too few to cover each
  // other's loads, so they take a second row, which they prefetch.
  const int block_count =
      int(line.width) * tiling.rows_per_block / cluster * (starts.grad.data ? 2 : 1);
  const int size = size_of(starts.dtype), blocks = capacity.threads / tiling.grid.threads;
  const int paying = larger(blocks <= 2 && (size == 2 || !starts.grad.data) ? 2 : 1,
                            (shared_bytes * 4 / (size * size) + block_count / 2) / block_count);
  const int tiles = ceil_div(rows, tiling.rows_per_block);
  tiling.rounds = clamp(tiles * cluster / (8 * device.multiprocessors * blocks), 1, paying);
  tiling.prefetches = true;
  tiling.round_rows = tiling.rows_per_block;
  tiling.block_rows = tiling.rounds * tiling.rows_per_block;
  tiling.grid = {ceil_div(tiles, tiling.rounds) * cluster, tiling.grid.threads, shared_bytes, false,
                 cluster};
  return tiling;
}

// Each block leaves a set of sums, so the blocks are few, large, and stay to the end. A thread
// takes as many packs as shared memory has room for their sums.
inline RowTiling tile_norm_backward(const Device& device, const Elements& starts, const Line& line,
                                    int table_bytes, int sum_arrays) {
  const int pack_size = row_pack_size(starts.dtype, sizeof(float)), rows = int(starts.space.count);
  const int pack_sum_bytes = sum_arrays * pack_size * sizeof(float);
  const int room =
      device.shared_bytes_per_multiprocessor - 2 * (table_bytes + 4 * kReservedSharedBytes);
  const int slots = clamp(room / kResidentThreads / larger(pack_sum_bytes, 1), 2,
                          norm_backward_capacity(size_of(starts.dtype)).slots);
  const int packs = int(packs_per_row(starts, line));
  const int threads = larger(ceil_div(packs, slots), spare_threads(device, starts, packs));
  RowTiling tiling =
      group_rows(starts, line, group_for(smaller(threads, kResidentThreads)), kResidentThreads / 2);
  const int set_bytes =
      sum_arrays ? int(most_packs(line.width, pack_size)) * pack_sum_bytes + sizeof(int) : 0;
  tiling.grid.shared_bytes = table_bytes + tiling.rows_per_block * set_bytes;
  const int resident = clamp(
      device.shared_bytes_per_multiprocessor / (tiling.grid.shared_bytes + kReservedSharedBytes), 1,
      kResidentThreads / tiling.grid.threads);
  const int most = smaller(device.multiprocessors * resident,
                           most_sum_sets(device, rows, line.width, sizeof(float)));
  const int tiles = ceil_div(rows, tiling.rows_per_block);
  // Rows that are a multiple of 8 apart are aligned alike, so a thread keeps its columns.
  tiling.grid.blocks = tiles <= most ? tiles : tiling.ragged ? most / 8 * 8 : most;
  tiling.rounds = ceil_div(tiles, larger(tiling.grid.blocks, 1));
  // Only a lone 16-bit row leaves memory idle. Elsewhere a prefetch would crowd the L2 cache.
  tiling.prefetches = size_of(starts.dtype) == 2 && tiling.rows_per_block == 1;
  tiling.block_rows = tiling.rows_per_block;
  tiling.round_rows = tiling.grid.blocks * tiling.rows_per_block;
  return tiling;
}

}  // namespace pace::cuda
