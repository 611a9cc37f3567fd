// Launch shapes, as pure functions of the device and the work. Measured on an H100.
#pragma once

#include <cstdlib>

#include "core/plan.h"

namespace pace::cuda {

inline int64_t knob(const char* name, int64_t value) {
  const char* text = getenv(name);
  return text ? atoll(text) : value;
}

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
         count >= (computing_is_slow ? 1 << 18 : knob("ANSWERS", 1 << 22));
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
                                        data_bytes / device.multiprocessors / knob("SHARE", 4));
  int log2 = pieces <= 8 ? 0 : knob("COPIES", 3);
  while (log2 > 0 && int64_t(word_bytes) << log2 > room) --log2;
  return log2;
}

// log2 of the copies of the coefficient sums in shared memory: one a lane, if there is room.
inline int sum_copies_log2(const Device& device, int table_bytes, int copy_bytes,
                           int64_t data_bytes) {
  const int64_t room = smaller<int64_t>(comfortable_shared_bytes(device) - table_bytes,
                                        data_bytes / device.multiprocessors);
  int log2 = knob("SUMS", 5);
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

// A tile is one batch for each thread of a block. A block stages its table once and then takes
// `rounds` tiles. Runs of `interleaved` blocks take their tiles in turn.
struct Schedule {
  int blocks, rounds, interleaved;
  int ahead;  // how far on a thread prefetches into L2, in packs; 0 for not at all

  PACE_HD int64_t first_tile(unsigned block) const {
    const unsigned place = block % interleaved;
    return int64_t(block - place) * rounds + place;
  }
};

struct Tiling {
  Grid grid;
  Schedule schedule;
};

inline Tiling tile_packs(const Device& device, int shared_bytes, int64_t packs, int packs_per_batch,
                         int64_t most_packs_per_block = 1 << 20) {
  int threads = knob("THREADS", 256);
  const int room = smaller<int>(device.shared_bytes_per_multiprocessor, knob("ROOM", 164) << 10);
  while (threads < kResidentThreads && kResidentThreads / threads * (shared_bytes + 1024) > room) {
    threads *= 2;
  }
  const int tile = threads * packs_per_batch;
  const int64_t tiles = ceil_div<int64_t>(packs, tile);

  // Many short blocks balance the load, until staging costs more than that saves.
  const int64_t wanted = clamp<int64_t>(knob("RATIO", 8) * larger(shared_bytes, 8192) / 16, tile,
                                        larger<int64_t>(most_packs_per_block, tile)) /
                         tile;
  const int resident = device.multiprocessors * (kResidentThreads / threads);
  const int64_t waves = larger<int64_t>(ceil_div(tiles, wanted * resident), 1);
  const int rounds = int(larger<int64_t>(ceil_div(tiles, waves * resident), 1));
  const int interleaved = rounds > 1 && knob("INTER", 1) ? resident : 1;
  const int blocks = int(round_up<int64_t>(ceil_div<int64_t>(tiles, rounds), interleaved));
  const int ahead = knob("PF", 0) * (interleaved > 1 ? resident * tile / 4 : tile / 4);
  return {{blocks, threads, shared_bytes}, {blocks, rounds, interleaved, ahead}};
}

// A row held in registers is shared by `group` threads with up to `slots` packs each.
struct RowTiling {
  Grid grid;
  int group, slots, rounds;
  bool prefetch;
};

constexpr int kMostRowThreads = 512;

inline RowTiling tile_rows(const Device& device, int shared_bytes, int64_t rows, int packs,
                           int most_slots) {
  // A power of two within a warp, else whole warps. Too few rows to fill the GPU are spread wider.
  const int64_t spare = device.multiprocessors * kResidentThreads / 2 / rows;
  most_slots = smaller<int>(most_slots, knob("SLOTS", 99));
  const int least = int(
      clamp<int64_t>(larger<int64_t>(ceil_div(packs, most_slots), smaller<int64_t>(spare, packs)),
                     4, kMostRowThreads));
  const int group = least <= 32 ? 1 << bit_width(least - 1) : round_up(least, 32);
  const int rows_per_block = larger<int>(knob("ROWTHREADS", 128) / group, 1);
  const int64_t tiles = ceil_div<int64_t>(rows, rows_per_block);
  const int64_t wanted = larger<int64_t>(
      knob("ROWROUNDS", 1), knob("ROWRATIO", 8) * shared_bytes / (16 * packs * rows_per_block));
  const int rounds = int(clamp<int64_t>(tiles / (16 * device.multiprocessors), 1, wanted));
  return {{int(ceil_div<int64_t>(tiles, rounds)), rows_per_block * group, shared_bytes},
          group,
          ceil_div(packs, group),
          rounds,
          knob("PREFETCH", 1) != 0};
}

}  // namespace pace::cuda
