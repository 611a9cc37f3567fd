// Launch shapes, as pure functions of the device and the work. Measured on an H100.
#pragma once

#include "core/plan.h"

namespace pace::cuda {

struct Device {
  int multiprocessors;
  int shared_bytes_per_multiprocessor, shared_bytes_per_block;
  bool reads_host_memory;
};

struct Grid {
  int blocks, threads;
  int shared_bytes = 0;
  bool starts_early = false;  // the kernel begins with wait_for_previous_kernel()
};

// The packed kernels get 64 registers, so this many threads fit on a multiprocessor.
constexpr int kResidentThreads = 1024;

// Below this count, reading the caller's table beats a second launch that prepares a plan.
inline bool plan_pays(const pace_table& table, int64_t count) {
  return count >= 1 << 17 || table.pieces > 4096;
}

// From this count on, staging all 65,536 answers for 16-bit x beats computing them.
inline bool answers_pay(const Device& device, bool computing_is_slow, int64_t count) {
  return device.shared_bytes_per_block >= kAnswerBytes &&
         count >= (computing_is_slow ? 1 << 18 : 1 << 20);
}

inline Grid scalar_grid(const Device& device, int64_t count) {
  constexpr int kThreads = 256;
  const int64_t blocks = ceil_div<int64_t>(count, kThreads);
  return {int(clamp<int64_t>(blocks, 1, 16 * device.multiprocessors)), kThreads};
}

// log2 of how many copies of something to stage, beside `other_bytes`. Shared memory is taken from
// the L1 cache, which must still hold the loads in flight; and staging must not outweigh the data.
inline int copies_log2(const Device& device, int most_log2, int copy_bytes, int other_bytes,
                       int64_t data_bytes) {
  const int64_t room =
      smaller<int64_t>(smaller(device.shared_bytes_per_block, 195 << 10) - other_bytes,
                       data_bytes / device.multiprocessors);
  int log2 = most_log2;
  while (log2 > 0 && int64_t(copy_bytes) << log2 > room) --log2;
  return log2;
}

// Eight lanes share each 16-byte access, so eight copies of a table's words end all bank conflicts.
inline int most_word_copies_log2(int pieces) { return pieces <= 8 ? 0 : 3; }

// A copy of the coefficient sums for each thread ends all contention.
constexpr int kMostSumCopiesLog2 = 10;

// Bounds the rounding error of a float32 sum before it moves to float64.
constexpr int kMostTermsPerPartialSum = 4096;

// The float64 arrays that coefficient sums gather in. Deterministic sums have one for each warp.
inline int sum_slots(const Device& device, int sums, int64_t count, bool deterministic) {
  constexpr int kMostSums = 1 << 22;
  const int64_t wanted = deterministic ? 32 * device.multiprocessors : 8;
  return int(larger<int64_t>(smaller(smaller(wanted, count / 256), int64_t{kMostSums / sums}), 1));
}

// One slice of the L2 cache serves about one ticket a nanosecond, which is too few. Counters only
// 256 bytes apart sometimes shared a slice, and then cost 8%.
constexpr int kCounters = 8, kCounterSpacing = 4096, kCounterBytes = kCounters * kCounterSpacing;

// A block stages its table once, then each warp takes `rounds` units, or draws tickets for them.
struct Tiling {
  Grid grid;
  int rounds, interleaved;
  bool tickets;
};

inline Tiling tile_units(const Device& device, int shared_bytes, int units, int unit_bytes,
                         bool has_counters, int most_units_per_block) {
  // Small blocks come and go smoothly, but each stages a table of its own. So they grow while the
  // tables are too large, for shared memory or beside the data, and there is work to fill them.
  const int64_t bytes = int64_t(units) * unit_bytes;
  const int block_bytes = shared_bytes + 1024;  // with what the system reserves
  const int64_t room = smaller<int64_t>(smaller(device.shared_bytes_per_multiprocessor, 164 << 10),
                                        bytes / device.multiprocessors / 4);
  int threads = 256;
  while (threads < kResidentThreads && kResidentThreads / threads * block_bytes > room &&
         units >= threads / 18 * device.multiprocessors) {
    threads *= 2;
  }
  const int warps = threads / 32, tiles = ceil_div(units, warps);
  const int resident =
      device.multiprocessors *
      clamp(device.shared_bytes_per_multiprocessor / block_bytes, 1, kResidentThreads / threads);
  // Clearing the counters takes some 2 us.
  if (has_counters && bytes >= 1 << 27)
    return {{resident, threads, shared_bytes, true}, 1, resident, true};

  // Short blocks keep together, until staging costs more than that saves.
  const int wanted = larger(
      smaller(16 * larger(shared_bytes, 2048) / unit_bytes, most_units_per_block) / warps, 1);
  const int waves = ceil_div(tiles, wanted * resident), rounds = ceil_div(tiles, waves * resident);
  const int interleaved = rounds > 1 ? resident : 1;
  return {{round_up(ceil_div(tiles, rounds), interleaved), threads, shared_bytes, true},
          rounds,
          interleaved,
          false};
}

// A row held in registers is shared by `group` threads: a power of two within a warp, or else a
// whole block.
struct RowTiling {
  Grid grid;
  int group, rounds;
};

inline RowTiling tile_rows(const Device& device, int shared_bytes, int rows, int width,
                           int pack_size, int most_slots, int most_threads) {
  // Rows that are too few to fill the GPU are spread wider.
  const int packs = ceil_div(width, pack_size);
  const int spare = smaller(device.multiprocessors * kResidentThreads / 2 / rows, packs);
  const int least = clamp(larger(ceil_div(packs, most_slots), spare), 4, most_threads);
  const int group = least <= 32 ? 1 << bit_width(least - 1) : round_up(least, 32);
  const int threads = group <= 32 ? 128 : group, rows_per_block = threads / group;
  // A block lives just long enough to pay for its staging. Large ones are too few to cover each
  // other's loads, so they take a second row, which they prefetch.
  const int wanted =
      larger(group > 256 ? 2 : 1, shared_bytes * pack_size / (64 * packs * rows_per_block));
  const int tiles = ceil_div(rows, rows_per_block);
  const int rounds =
      clamp(tiles / (8 * device.multiprocessors * (kResidentThreads / threads)), 1, wanted);
  return {{ceil_div(tiles, rounds), threads, shared_bytes}, group, rounds};
}

}  // namespace pace::cuda
