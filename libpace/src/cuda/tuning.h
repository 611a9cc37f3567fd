// The kernels, their sizes in shared memory and their launch shapes, as pure functions of the
// device and the work. The thresholds were measured on an H100.
#pragma once

#include "core/plan.h"

namespace pace::cuda {

// A kernel is "staged" if it first copies its table to shared memory. Those move 16 bytes, a
// "pack", with each access.
enum class Kernel {
  kNone,
  kRaw,             // one element a thread, from the caller's own table
  kPlanned,         // one element a thread, from a plan in global memory
  kStaged,          // the usual one
  kStagedRole,      // for softmax's exp, the hardware's 16-bit formats and fixed point
  kLaneEntries,     // for a high degree and few pieces
  kRotatedWords,    // for a high degree and many pieces
  kAnswers,         // reads the result from all 65,536 answers for 16-bit x
  kAnswerWindow,    // the same, with only as many in shared memory as fit
  kStagedGate,      // both gradients of a gated table
  kStagedSums,      // a coefficient gradient, summed in shared memory
  kPlannedSums,     // the same for any table, or in a fixed order
  kChannels,        // a column for each index along an axis of contiguous arrays
  kValues,          // every column at each x
  kSummedValues,    // the gradient of those for x
  kValuePacks,      // either of those two, a pack of 16-bit columns at a time
  kColumnSums,      // the gradient for the coefficients of a table with columns
  kPlannedColumns,  // any of those five, from a plan in global memory
  kHeld,            // a row is held in registers
  kHeldGrid,        // the same, with the plan's exp grid
  kStreamed,        // a row is read again for each pass
  kStreamedGrid,    // the same, with the plan's exp grid
};

constexpr int kWarp = 32, kPackBytes = 16;
constexpr int kReservedSharedBytes = 1024;  // by the system, for each block

struct Device {
  int multiprocessors;
  int shared_bytes_per_multiprocessor, shared_bytes_per_block;
  bool reads_host_memory;
  bool has_clusters = false;
  Kernel forced = Kernel::kNone;

  Device with_shared_bytes(int per_block) const {
    Device less = *this;
    less.shared_bytes_per_block = smaller(shared_bytes_per_block, per_block);
    less.shared_bytes_per_multiprocessor =
        smaller(shared_bytes_per_multiprocessor, per_block + kReservedSharedBytes);
    return less;
  }
};

struct Grid {
  int blocks, threads;
  int shared_bytes = 0;
  bool starts_early = false;  // the kernel begins with wait_for_previous_kernel()
  int cluster = 1;            // blocks that can read each other's shared memory
};

// The packed kernels get 64 registers, so this many threads fit on a multiprocessor.
constexpr int kResidentThreads = 1024;

// Below this count, reading the caller's table beats a second launch that prepares a plan.
inline bool plan_pays(const pace_table& table, int64_t count) {
  return count >= 1 << 17 || table.pieces > 4096;
}

// From this count on, staging all 65,536 answers for 16-bit x beats computing them.
inline bool answers_pay(bool computing_is_slow, int64_t count) {
  return count >= (computing_is_slow ? 1 << 18 : 1 << 20);
}

// The answers that are staged where not all fit: those of both signs for `size` magnitudes, from
// the one whose bits are `first`. They lie around 1, as most data does.
struct AnswerWindow {
  uint32_t first, size;
};

inline int answer_window_bytes(const Device& device) {
  return smaller(device.shared_bytes_per_block, 96 << 10) / 4096 * 4096;
}

inline AnswerWindow answer_window(pace_dtype dtype, int bytes) {
  const int size = bytes / 2 / sizeof(uint16_t);
  return {uint32_t(larger(to_16_bits(1.0f, dtype) - size / 16 * 9, 0)), uint32_t(size)};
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
constexpr int kMostWordCopies = 8;
inline int most_word_copies_log2(int pieces) { return pieces <= kMostWordCopies ? 0 : 3; }

// A staged table is its index, and then the copies of its derivative's words.
template <class T>
PACE_HD int staged_word_bytes(const PlanRef<T>& plan, int copies_log2) {
  return plan.layout.pieces * plan.words_per_piece() * int(sizeof(Word<T>)) << copies_log2;
}
template <class T>
PACE_HD int staged_bytes(const PlanRef<T>& plan, int copies_log2) {
  return plan.layout.words_offset + staged_word_bytes(plan, copies_log2);
}

inline int staged_grid_bytes(const ExpGrid& grid) {
  return grid.words_offset() + 2 * grid.buckets * kMostWordCopies * int(sizeof(Word<float>));
}

// The words of a float32 piece of degree 12 to 15.
constexpr int kHighDegreeWords = 4;

// A 16-bit copy of every bucket's entry for each lane.
inline int lane_entry_bytes(const PlanLayout& layout) { return layout.buckets * kWarp * 2; }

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

// A block stages its table once, then each warp takes `rounds` chunks, or draws tickets for them.
struct Tiling {
  Grid grid;
  int rounds, interleaved;
  bool tickets;
};

inline Tiling tile_chunks(const Device& device, int shared_bytes, int chunks, int chunk_bytes,
                          bool has_counters, int most_chunks_per_block) {
  // Small blocks come and go smoothly, but each stages a table of its own. So they grow while the
  // tables are too large, for shared memory or beside the data, and there is work to fill them.
  const int64_t bytes = int64_t(chunks) * chunk_bytes;
  const int block_bytes = shared_bytes + kReservedSharedBytes;
  const int64_t room = smaller<int64_t>(smaller(device.shared_bytes_per_multiprocessor, 164 << 10),
                                        bytes / device.multiprocessors / 4);
  int threads = 256;
  while (threads < kResidentThreads && kResidentThreads / threads * block_bytes > room &&
         chunks >= threads / 18 * device.multiprocessors) {
    threads *= 2;
  }
  const int warps = threads / 32, tiles = ceil_div(chunks, warps);
  const int resident =
      device.multiprocessors *
      clamp(device.shared_bytes_per_multiprocessor / block_bytes, 1, kResidentThreads / threads);
  // Clearing the counters takes some 2 us.
  if (has_counters && bytes >= 1 << 27)
    return {{resident, threads, shared_bytes, true}, 1, resident, true};

  // Short blocks keep together, until staging costs more than that saves.
  const int wanted = larger(
      smaller(16 * larger(shared_bytes, 2048) / chunk_bytes, most_chunks_per_block) / warps, 1);
  const int waves = ceil_div(tiles, wanted * resident), rounds = ceil_div(tiles, waves * resident);
  const int interleaved = rounds > 1 ? resident : 1;
  return {{round_up(ceil_div(tiles, rounds), interleaved), threads, shared_bytes, true},
          rounds,
          interleaved,
          false};
}

}  // namespace pace::cuda
