// Launch shapes, as pure functions of the device and the work. Measured on an H100.
#pragma once

#include <cstdlib>

#include "core/plan.h"

namespace pace::cuda {

inline int64_t knob(const char* name, int64_t value) {
  const char* text = getenv(name);
  return text ? atoll(text) : value;
}

#ifndef NCOUNT
#define NCOUNT 8
#endif
struct Device {
  int multiprocessors;
  int shared_bytes_per_multiprocessor, shared_bytes_per_block;
  bool reads_host_memory;
};

struct Grid {
  int blocks, threads;
  int shared_bytes = 0;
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
         count >= (computing_is_slow ? 1 << 18 : knob("ANSWERS", 1 << 20));
}

inline Grid scalar_grid(const Device& device, int64_t count) {
  constexpr int kThreads = 256;
  const int64_t blocks = ceil_div<int64_t>(count, kThreads);
  return {int(clamp<int64_t>(blocks, 1, 16 * device.multiprocessors)), kThreads};
}

// Shared memory is taken from the L1 cache, which must also hold the loads in flight.
inline int comfortable_shared_bytes(const Device& device) {
  return smaller<int>(device.shared_bytes_per_block, knob("COMFORT", 195) << 10);
}

// log2 of the copies of a table's words to stage. Eight lanes share each 16-byte access, so eight
// copies end all bank conflicts; but staging must stay small beside the data.
inline int word_copies_log2(const Device& device, int pieces, int other_bytes, int word_bytes,
                            int64_t data_bytes) {
  const int64_t room = smaller<int64_t>(comfortable_shared_bytes(device) - other_bytes,
                                        data_bytes / device.multiprocessors / knob("SHARE", 1));
  int log2 = pieces <= 8 ? 0 : knob("COPIES", 3);
  while (log2 > 0 && int64_t(word_bytes) << log2 > room) --log2;
  return log2;
}

// log2 of the copies of the coefficient sums in shared memory: as many as fit, to spare them
// contention.
inline int sum_copies_log2(const Device& device, int table_bytes, int copy_bytes,
                           int64_t data_bytes) {
  const int64_t room = smaller<int64_t>(comfortable_shared_bytes(device) - table_bytes,
                                        data_bytes / device.multiprocessors);
  int log2 = knob("SUMS", 10);
  while (log2 > 0 && int64_t(copy_bytes) << log2 > room) --log2;
  return log2;
}

// Bounds the rounding error of a float32 sum before it moves to float64.
constexpr int kMostTermsPerPartialSum = 4096;

// The float64 arrays that coefficient sums gather in. Deterministic sums have one for each warp.
inline int sum_slots(const Device& device, int coeffs, int64_t count, bool deterministic) {
  constexpr int kMostSums = 1 << 22;
  const int64_t wanted = deterministic ? 32 * device.multiprocessors : 8;
  return int(
      larger<int64_t>(smaller(smaller(wanted, count / 256), int64_t{kMostSums / coeffs}), 1));
}

// Ticket counters lie far enough apart to be served by different slices of the L2 cache.
constexpr int kCounters = NCOUNT, kCounterBytes = 1 << 20;

// A block stages its table once, then each warp takes `rounds` units, or draws tickets for them.
struct Tiling {
  Grid grid;
  int rounds, interleaved;
  bool tickets;
};

inline Tiling tile_units(const Device& device, int shared_bytes, int units, int unit_bytes,
                         bool has_counters, int most_units_per_block) {
  // Small blocks come and go smoothly, but each stages a table of its own.
  int threads = knob("THREADS", 256);
  const int64_t bytes = int64_t(units) * unit_bytes;
  const int64_t room =
      smaller<int64_t>(smaller<int>(device.shared_bytes_per_multiprocessor, 164 << 10),
                       bytes / device.multiprocessors / knob("WIDE", 4));
  while (threads < kResidentThreads && kResidentThreads / threads * (shared_bytes + 1024) > room &&
         (units * 32 >= 2 * threads * device.multiprocessors * 7 / 8)) {
    threads *= 2;
  }
  const int warps = threads / 32, tiles = ceil_div(units, warps);
  const int per_multiprocessor =
      clamp<int>(device.shared_bytes_per_multiprocessor / (shared_bytes + 1024), 1,
                 larger<int>(kResidentThreads / threads - knob("FEWER", 0), 1));
  const int resident = device.multiprocessors * per_multiprocessor;
  // Clearing the counters takes some 2 us.
  if (has_counters && bytes >= 1 << 27 && knob("TICKETS", 1))
    return {{resident, threads, shared_bytes}, 1, resident, true};

  // Short blocks keep together, until staging costs more than that saves.
  const int wanted =
      larger<int>(smaller<int>(knob("RATIO", 16) * larger(shared_bytes, 2048) / unit_bytes,
                               most_units_per_block) /
                      warps,
                  1);
  const int waves = ceil_div(tiles, wanted * resident), rounds = ceil_div(tiles, waves * resident);
  const int interleaved = rounds > 1 ? resident : 1;
  return {{round_up(ceil_div(tiles, rounds), interleaved), threads, shared_bytes},
          rounds,
          interleaved,
          false};
}

// A row held in registers is shared by `group` threads: a power of two within a warp, or else a
// whole block.
struct RowTiling {
  Grid grid;
  int group, rounds;
  bool prefetch;
};

inline RowTiling tile_rows(const Device& device, int shared_bytes, int rows, int packs,
                           int most_slots, int most_threads) {
  // Rows that are too few to fill the GPU are spread wider.
  const int spare = smaller(device.multiprocessors * kResidentThreads / 2 / rows, packs);
  const int least =
      clamp(larger<int>(ceil_div<int>(packs, smaller<int>(most_slots, knob("SLOTS", 9))), spare), 4,
            most_threads);
  const int group = least <= 32 ? 1 << bit_width(least - 1) : round_up(least, 32);
  const int threads = group <= 32 ? knob("ROWTHREADS", 128) : group;
  const int tiles = ceil_div(rows, threads / group), tile_bytes = 16 * packs * (threads / group);
  const int wanted = larger<int>(knob("ROWROUNDS", group > 256 ? 2 : 1),
                                 knob("ROWRATIO", 3) * shared_bytes / tile_bytes);
  const int rounds =
      clamp(tiles / (8 * device.multiprocessors * (kResidentThreads / threads)), 1, wanted);
  return {
      {ceil_div(tiles, rounds), threads, shared_bytes}, group, rounds, knob("PREFETCH", 1) != 0};
}

}  // namespace pace::cuda
