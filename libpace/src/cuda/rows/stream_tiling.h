// How rows that are read again for each pass are shared among threads and blocks.
#pragma once

#include <cstdlib>

#include "cuda/rows/tiling.h"

namespace pace::cuda {

// A streamed row is shared by a group of threads in each block of a cluster. Where rows are
// interleaved in memory, several go abreast: neighbouring threads take neighbouring rows. The
// threads of rows that go abreast are a team. All these counts are powers of two.
struct StreamTiling {
  Grid grid;
  int group_log2, members_log2;  // a row's threads in one block, and in all
  int abreast_log2;
  int rows_per_block;
  int scratch_bytes;    // for the team's merges, at the start of shared memory
  bool sums_in_shared;  // for a norm's weight and bias
};

// `sum_arrays` counts the gradients of a norm's weight and bias that are wanted.
inline StreamTiling tile_streams(const Device& device, const Elements& starts, const Line& line,
                                 int arithmetic_size, int table_bytes, int sum_arrays) {
  constexpr int kThreads = 512;
  const auto log2_for = [](int64_t count) {
    return bit_width(uint32_t(clamp<int64_t>(count, 1, 1 << 20) - 1));
  };
  const int pack_size = row_pack_size(starts.dtype, arithmetic_size);
  const int64_t rows = starts.space.count, packs = ceil_div<int64_t>(line.width, pack_size);
  const bool interleaved = rows > 1 && std::abs(starts.x.strides[0]) < std::abs(line.x_step);

  // A thread takes few enough packs for the L1 cache to keep them between passes, and for shared
  // memory to keep their sums. Rows that are too few to fill the GPU are spread wider.
  const int sum_bytes_per_pack = sum_arrays * pack_size * arithmetic_size;
  const int room = device.shared_bytes_per_multiprocessor / 2 / kResidentThreads;
  const int per_thread =
      sum_arrays ? clamp(room / sum_bytes_per_pack, 2, 6) : (starts.grad.data ? 6 : 32);
  const int64_t spare = smaller(device.multiprocessors * kResidentThreads / 4 / rows, packs);
  const int wanted_log2 = log2_for(larger(ceil_div<int64_t>(packs, per_thread), spare));

  StreamTiling tiling{};
  tiling.abreast_log2 = interleaved ? log2_for(smaller<int64_t>(starts.space.width(), kWarp)) : 0;
  const bool clusters = device.has_clusters && !interleaved && !sum_arrays;
  const int most_threads = interleaved || clusters ? kThreads : kResidentThreads;
  tiling.group_log2 = smaller(wanted_log2, log2_for(most_threads) - tiling.abreast_log2);
  const int64_t set_bytes = most_packs(line.width, pack_size) * sum_bytes_per_pack + sizeof(int);
  const auto lay_out = [&](int threads) {
    tiling.grid.threads = threads;
    tiling.rows_per_block = threads >> tiling.group_log2;
    const int per_total = (threads / kWarp << tiling.abreast_log2) + 1;
    tiling.scratch_bytes = round_up(2 * kMostRowSums * per_total * arithmetic_size, kPackBytes);
    return tiling.scratch_bytes + (sum_arrays ? tiling.rows_per_block * set_bytes : 0);
  };
  const int team = 1 << (tiling.group_log2 + tiling.abreast_log2);
  int64_t bytes = lay_out(larger(team, sum_arrays ? kThreads : 256));
  tiling.sums_in_shared = sum_arrays && bytes <= device.shared_bytes_per_block;
  if (sum_arrays && !tiling.sums_in_shared) {
    tiling.abreast_log2 = 0;
    tiling.group_log2 = log2_for(kResidentThreads);
    bytes = lay_out(kResidentThreads) - set_bytes;
  }
  const int cluster_log2 =
      clusters ? smaller(wanted_log2 - tiling.group_log2, log2_for(kMostClusterBlocks)) : 0;
  tiling.members_log2 = tiling.group_log2 + cluster_log2;
  tiling.grid.cluster = 1 << cluster_log2;
  tiling.grid.shared_bytes = int(bytes) + table_bytes;

  // A block takes several rows in turn, and prefetches each during the one before.
  const int64_t tiles = ceil_div<int64_t>(rows, tiling.rows_per_block);
  const int resident =
      device.multiprocessors * clamp(device.shared_bytes_per_multiprocessor /
                                         (tiling.grid.shared_bytes + kReservedSharedBytes),
                                     1, kResidentThreads / tiling.grid.threads);
  int64_t blocks = smaller<int64_t>(tiles, resident * 32);
  if (sum_arrays) {
    const int most = smaller(resident, most_sum_sets(device, rows, line.width, arithmetic_size));
    // Rows that are a multiple of 8 apart are aligned alike, so a thread's packs suit them all.
    const int multiple = starts.x.strides[0] % kPackBytes && most >= 8 ? 8 : 1;
    blocks = smaller<int64_t>(tiles, most / multiple * multiple);
  }
  tiling.grid.blocks = int(blocks) << cluster_log2;
  return tiling;
}

}  // namespace pace::cuda
