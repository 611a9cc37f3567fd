// Vector values: each x is located once, and serves every column.
#include "cuda/columns/shared.cuh"

namespace pace::cuda {
namespace {

constexpr int N = kValueBatch;

// Each lane locates N positions. The warp then writes their values in the order of memory, and a
// lane fetches the piece that it needs from the lane that found it.
template <class S>
__global__ void __launch_bounds__(kResidentThreads)
    values_kernel(const PlanRef<float> plan, const __grid_constant__ Elements part,
                  const int columns, const int slots) {
  const auto staged = stage_columns(plan, slots, [&](int slot) { return slot % columns; });
  const int lane = threadIdx.x % kWarp, group = kWarp * columns, slot_step = kWarp % slots;
  const int64_t count = part.space.count, x_stride = part.x.strides[0];
  const int64_t step = threads_in_grid() * N;
  const uint32_t per_position = ceil_div(1u << 31, uint32_t(columns));  // exact up to 2^12 columns
  S next[N] = {};
  const auto load_from = [&](int64_t first) {
    const int left = int(clamp<int64_t>(count - first, 0, kWarp * N)) - lane;
    char* source = part.x.data + (first + lane) * x_stride;
    PACE_EACH(e, N) {
      if (e * kWarp < left) next[e] = *global<S>(source);
      source += kWarp * x_stride;
    }
  };
  with_usual_kind(staged, 0, [&](const ArrangedTable<float>& table) {
    const bool needs_x = table.switches.mode == Mode::kZero || table.switches.mode == Mode::kClamp;
    int64_t first = thread_in_grid() / kWarp * kWarp * N;
    for (load_from(first); first < count; first += step) {
      float own_x[N], own_t[N];
      int own_row[N];
      widen_each(next, part.dtype, own_x);
      load_from(first + step);
      locate(table, own_x, own_row, own_t);
      PACE_EACH(e, N) own_row[e] *= slots;
      const int left = int(smaller<int64_t>(count - first, kWarp * N)) * columns;
      S* const start = reinterpret_cast<S*>(part.out.data) + first * columns;
      int slot = lane % slots;
      PACE_NO_UNROLL
      for (int round = 0, index = lane; round < columns; ++round, index += kWarp) {
        const int owner = __umulhi(2 * index, per_position);
        float x[N], t[N], y[N];
        int row[N];
        PACE_EACH(e, N) {
          row[e] = __shfl_sync(kAllLanes, own_row[e], owner) + slot;
          x[e] = t[e] = __shfl_sync(kAllLanes, own_t[e], owner);
        }
        if (needs_x) PACE_EACH(e, N) x[e] = __shfl_sync(kAllLanes, own_x[e], owner);
        evaluate_located(table, x, row, t, y);
        store_each<S>(
            y, part.dtype, [&](int e) { return index + e * group < left; },
            [&](int e) { return reinterpret_cast<char*>(start + uint32_t(index + e * group)); });
        slot += slot_step - (slot + slot_step >= slots ? slots : 0);
      }
    }
  });
}

// The gradient for x. A few lanes share a position, take its columns in turn, and add up.
template <class S, class T, class Table>
PACE_DEVICE void sum_values(const Table& table, int piece_stride, int column_stride,
                            const Elements& part, const ColumnSteps& steps, int lanes_log2) {
  if (!std::is_same_v<S, AnyStored>) __builtin_assume(part.space.ndim == 1);
  const int lanes = 1 << lanes_log2, lane = threadIdx.x & (lanes - 1),
            per_warp = kWarp >> lanes_log2;
  const int64_t count = part.space.count, step = (threads_in_grid() >> lanes_log2) * N;
  for (int64_t first = thread_in_grid() / kWarp * per_warp * N; first < count; first += step) {
    const auto position = [&](int e) {
      return first + e * per_warp + (threadIdx.x % kWarp >> lanes_log2);
    };
    Loaded<S> stored[N], next[N];
    char* grads[N];
    PACE_EACH(e, N) {
      const int64_t at = smaller(position(e), count - 1);
      stored[e] = load_element<S>(part.space.address(part.x, at), part.dtype);
      grads[e] = part.space.address(part.gate, at);
    }
    const auto load_next_column = [&] {
      PACE_EACH(e, N) {
        next[e] = load_element<S>(grads[e], part.dtype);
        grads[e] += lanes * steps.gate;
      }
    };
    if (part.space.ndim == 1 && first + step + per_warp * N <= count) {
      const int64_t ahead =
          step * part.gate.strides[0] + lane * (steps.count >> lanes_log2) * steps.gate;
      PACE_EACH(e, N) prefetch_line<Cache::kL2>(grads[e] + ahead);
      prefetch_line<Cache::kL2>(part.x.data + (position(lane % N) + step) * part.x.strides[0]);
    }
    PACE_EACH(e, N) grads[e] += lane * steps.gate;
    if (lane < steps.count) load_next_column();
    T x[N], t[N], total[N] = {};
    int piece[N];
    widen_each(stored, part.dtype, x);
    locate(table, x, piece, t);
    PACE_NO_UNROLL
    for (int column = lane; column < steps.count; column += lanes) {
      T grad[N], slope[N];
      int row[N];
      widen_each(next, part.dtype, grad);
      if (column + lanes < steps.count) load_next_column();
      PACE_EACH(e, N) row[e] = piece[e] * piece_stride + column * column_stride;
      evaluate_located(table, x, row, t, slope);
      PACE_EACH(e, N) total[e] += slope[e] * grad[e];
    }
    PACE_EACH(e, N) total[e] = sum_over_lanes(total[e], lanes);
    store_each<S>(
        total, part.dtype, [&](int e) { return lane == 0 && position(e) < count; },
        [&](int e) { return part.space.address(part.out, position(e)); });
  }
}

template <class S, class T>
__global__ void __launch_bounds__(kResidentThreads)
    summed_values_kernel(const PlanRef<T> plan, const __grid_constant__ Elements part,
                         const ColumnSteps steps, const int slots, const int lanes_log2) {
  if constexpr (std::is_same_v<S, AnyStored>) {
    sum_values<S, T>(UnstagedColumns<T>(plan), 1, plan.layout.pieces, part, steps, lanes_log2);
  } else {
    const auto staged = stage_columns(plan, slots, [&](int slot) { return slot % steps.count; });
    with_usual_kind(staged, 1, [&](const ArrangedTable<float>& table) {
      sum_values<S, T>(table, slots, 1, part, steps, lanes_log2);
    });
  }
}

}  // namespace

void launch_values(const Launcher& launcher, const ColumnGrid& tiling, const PlanRef<float>& plan,
                   const Elements& part, int columns) {
  with_stored_type<float>(part.dtype, [&](auto stored) {
    launcher.launch(values_kernel<decltype(stored)>, tiling.grid, plan, part, columns,
                    tiling.slots);
  });
}

template <class T>
void launch_summed_values(const Launcher& launcher, const ColumnGrid& tiling,
                          const PlanRef<T>& plan, const Elements& part, const ColumnSteps& steps) {
  const auto launch = [&](auto stored) {
    launcher.launch(summed_values_kernel<decltype(stored), T>, tiling.grid, plan, part, steps,
                    tiling.slots, summing_lanes_log2(steps.count));
  };
  if constexpr (sizeof(T) == 4) {
    if (tiling.grid.shared_bytes) return with_stored_type<T>(part.dtype, launch);
  }
  launch(AnyStored{});
}

template void launch_summed_values(const Launcher&, const ColumnGrid&, const PlanRef<float>&,
                                   const Elements&, const ColumnSteps&);
template void launch_summed_values(const Launcher&, const ColumnGrid&, const PlanRef<double>&,
                                   const Elements&, const ColumnSteps&);

}  // namespace pace::cuda
