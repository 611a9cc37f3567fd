// A column for each index along one axis of contiguous arrays: see ChannelTiling.
#include "cuda/columns/shared.cuh"

namespace pace::cuda {
namespace {

// The arrays' last pack may be cut short.
__device__ __noinline__ Pack load_part(const char* address, int bytes) {
  Pack pack{};
  memcpy(&pack, address, bytes);
  return pack;
}

__device__ __noinline__ void store_part(char* address, int bytes, Pack pack) {
  memcpy(address, &pack, bytes);
}

constexpr int kPacksAhead = 3;

template <class S>
__global__ void __launch_bounds__(kChannelThreads, kResidentThreads / kChannelThreads)
    channels_kernel(const PlanRef<float> plan, const ChannelTiling tiling, const int columns,
                    const pace_dtype dtype, const char* x, const char* gate, char* out) {
  constexpr int N = kPackSize<S>;
  const int log2 = tiling.tile_log2, mask = (1 << log2) - 1;
  const int64_t tile_start = int64_t(blockIdx.x % tiling.tiles) * N << log2;
  const int64_t first_run = tile_start / tiling.inner, first_column = first_run % columns;
  // The tile's runs of one column, as if none were longer than twice the tile.
  const int run = int(smaller<int64_t>(tiling.inner, 2 * N << log2));
  const int lead = int(larger<int64_t>(run - ((first_run + 1) * tiling.inner - tile_start), 0));
  const auto staged = stage_columns(plan, tiling.slots, [&](int slot) {
    const int runs = tiling.by_element ? (lead + (slot & mask) * N + (slot >> log2)) / run
                                       : slot / kMostWordCopies;
    return int(first_column + runs) % columns;
  });

  const int64_t first_line = int64_t(blockIdx.x / tiling.tiles) * tiling.lines;
  const int64_t start = first_line * tiling.period + tile_start;
  const int lines =
      int(smaller<int64_t>(tiling.lines, ceil_div(tiling.count, tiling.period) - first_line));
  const int line_bytes = lines > 1 ? int(tiling.period * sizeof(S)) : 0, items = lines << log2;
  const int end =
      int(smaller<int64_t>((tiling.count - start) * int(sizeof(S)), INT32_MAX - kPackBytes));
  const int tile_packs = int(smaller<int64_t>((tiling.period - tile_start) / N, mask + 1));
  const uint32_t per_run = ceil_div(1u << 31, uint32_t(run));
  x += start * sizeof(S), out += start * sizeof(S);
  if (gate) gate += start * sizeof(S);
  const auto offset_of = [&](int item) {
    const bool exists = (item & mask) < tile_packs && item < items;
    return exists ? (item >> log2) * line_bytes + (item & mask) * kPackBytes : end;
  };
  const auto load = [&](const char* array, int at) {
    if (at + kPackBytes <= end) return load_pack(array + at);
    return at < end ? load_part(array + at, end - at) : Pack{};
  };

  with_usual_kind<false>(staged, 0, [&](const ArrangedTable<float>& table) {
    // The next pack is in flight while this one is evaluated, and a later one goes to the L2 cache.
    int next_at = offset_of(threadIdx.x);
    Pack next = load(x, next_at);
    PACE_NO_UNROLL
    for (int item = threadIdx.x; item < items; item += kChannelThreads) {
      const int at = next_at, pack = item & mask;
      float values[N], t[N], y[N];
      int piece[N], row[N];
      widen<S>(next, dtype, values);
      next_at = offset_of(item + kChannelThreads);
      next = load(x, next_at);
      if (const int later = offset_of(item + kPacksAhead * kChannelThreads); later < end) {
        prefetch_line<Cache::kL2>(x + later);
        if (gate) prefetch_line<Cache::kL2>(gate + later);
      }
      locate(table, values, piece, t);
      if (tiling.by_element) {
        PACE_EACH(e, N) row[e] = piece[e] * tiling.slots + pack + (e << log2);
      } else {
        const int place = lead + pack * N;
        int runs = __umulhi(2 * place, per_run);
        runs -= runs * run > place;  // The quotient may be one too large.
        const int own = runs * kMostWordCopies + threadIdx.x % kMostWordCopies,
                  left = (runs + 1) * run - place;
        PACE_EACH(e, N) row[e] = piece[e] * tiling.slots + (e < left ? own : own + kMostWordCopies);
      }
      evaluate_located(table, values, row, t, y);
      if (gate) {
        widen<S>(load(gate, at), dtype, values);
        with_constant<S>(dtype,
                         [&](auto known) { apply_gate(known.value, table.order, values, y); });
      }
      const Pack result = narrow<S>(y, dtype);
      if (at + kPackBytes <= end) {
        store_pack(out + at, result);
      } else if (at < end) {
        store_part(out + at, end - at, result);
      }
    }
  });
}

}  // namespace

void launch_channels(const Launcher& launcher, const ChannelTiling& tiling,
                     const PlanRef<float>& plan, const Elements& part, int columns) {
  with_stored_type<float>(part.dtype, [&](auto stored) {
    launcher.launch(channels_kernel<decltype(stored)>, tiling.grid, plan, tiling, columns,
                    part.dtype, part.x.data, part.gate.data, part.out.data);
  });
}

}  // namespace pace::cuda
