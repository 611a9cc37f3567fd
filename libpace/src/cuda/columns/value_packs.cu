// 16-bit vector values, and their gradient for x. A lane takes one pack of a position's columns.
#include "cuda/columns/shared.cuh"

namespace pace::cuda {
namespace {

// The words of a lane's columns are in slots of its own banks, kMostWordCopies apart.
template <bool kSums>
__global__ void __launch_bounds__(kResidentThreads)
    value_packs_kernel(const PlanRef<float> plan, const __grid_constant__ Elements part,
                       const int columns, const int lanes_log2) {
  constexpr int N = kPackSize<uint16_t>, K = pack_batch(kSums);
  const int lanes = 1 << lanes_log2, lane = threadIdx.x & (lanes - 1);
  const auto staged = stage_columns(plan, kValuePackSlots, [&](int slot) {
    return smaller((slot & (lanes - 1)) * N + slot / kMostWordCopies, columns - 1);
  });
  const ArrangedTable<float> table = as_usual_kind<true>(staged, kSums);
  const int count = int(part.space.count), per_warp = kWarp >> lanes_log2;
  const int own = threadIdx.x % kWarp >> lanes_log2, step = (threads_in_grid() >> lanes_log2) * K;
  const bool has_pack = lane * N < columns;
  // Lanes with nothing to do read what another lane does.
  const auto address = [&](const Operand& operand, int position) {
    return operand.data + int64_t(smaller(position, count - 1)) * int(operand.strides[0]);
  };
  const auto pack_at = [&](int position) {
    return address(kSums ? part.gate : part.out, position) + (has_pack ? lane * kPackBytes : 0);
  };
  uint16_t next[K];
  const auto load_next = [&](int first) {
    PACE_EACH(k, K) {
      next[k] = *global<uint16_t>(address(part.x, first + k * per_warp));
      if (kSums) prefetch_line<Cache::kL2>(pack_at(first + k * per_warp));
    }
  };
  int first = thread_in_grid() / kWarp * per_warp * K + own;
  for (load_next(first); first - own < count; first += step) {
    const auto position = [&](int k) { return first + k * per_warp; };
    Pack grads[K];
    if constexpr (kSums) PACE_EACH(k, K) grads[k] = load_pack(pack_at(position(k)));
    float own_x[K], own_t[K], total[K] = {};
    int piece[K];
    widen_each(next, part.dtype, own_x);
    load_next(first + step);
    locate(table, own_x, piece, own_t);
    PACE_EACH(k, K) {
      float x[N], t[N], y[N];
      int row[N];
      PACE_EACH(e, N) {
        x[e] = own_x[k], t[e] = own_t[k];
        row[e] = piece[k] * kValuePackSlots + threadIdx.x % kMostWordCopies + e * kMostWordCopies;
      }
      evaluate_located(table, x, row, t, y);
      if constexpr (kSums) {
        float grad[N];
        widen<uint16_t>(grads[k], part.dtype, grad);
        PACE_EACH(e, N) total[k] = fused(y[e], grad[e], total[k]);
        total[k] = sum_over_lanes(has_pack ? total[k] : 0, lanes);
      } else if (has_pack && position(k) < count) {
        store_pack(pack_at(position(k)), narrow<uint16_t>(y, part.dtype));
      }
    }
    if constexpr (kSums) {
      store_each<uint16_t>(
          total, part.dtype, [&](int k) { return lane == 0 && position(k) < count; },
          [&](int k) { return address(part.out, position(k)); });
    }
  }
}

}  // namespace

void launch_value_packs(const Launcher& launcher, const ColumnGrid& tiling,
                        const PlanRef<float>& plan, const Elements& part,
                        const ColumnSteps& steps) {
  launcher.launch(steps.sums_out ? value_packs_kernel<true> : value_packs_kernel<false>,
                  tiling.grid, plan, part, steps.count, pack_lanes_log2(steps.count));
}

}  // namespace pace::cuda
