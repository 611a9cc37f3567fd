// Tables with columns: lays out the workspace, and takes the quickest kernel that suits each part.
#include "column_call.h"
#include "cuda/columns/shared.cuh"

namespace pace::cuda {
namespace {

// Whether a kernel that stages its columns is taken. As in choice.h, a test may force one.
bool takes(const Device& device, Kernel kernel, const ColumnGrid& tiling) {
  const bool can = tiling.grid.blocks && tiling.grid.shared_bytes <= device.shared_bytes_per_block;
  if (!can || device.forced == Kernel::kPlannedColumns || !(tiling.pays || device.forced == kernel))
    return false;
  this_thread().last = kernel;
  return true;
}

template <class T>
void sum_over_columns(const Launcher& launcher, const PlanRef<T>& plan, const Elements& part,
                      const ColumnSteps& steps, bool may_stage) {
  const Device& device = launcher.device();
  const int64_t warps = summing_warps(part, steps.count);
  // With an odd count of slots, neighbouring pieces of a column lie in different banks.
  const int slots =
      summing_lanes_log2(steps.count) < 3 ? steps.count | 1 : round_up(steps.count, 8);
  ColumnGrid tiling = tile_all_columns(device, plan, slots, warps,
                                       part.space.count * steps.count * size_of(part.dtype));
  if (!may_stage || !steps.count || part.space.ndim > 1 ||
      !takes(device, Kernel::kSummedValues, tiling))
    tiling = {scalar_grid(device, warps * kWarp)};
  launch_summed_values(launcher, tiling, plan, part, steps);
}

template <class T>
void run_part(const Launcher& launcher, const PlanRef<T>& plan, Elements part,
              const ColumnSteps& steps, double* sums, bool is_ordered) {
  const Device& device = launcher.device();
  const bool may_stage = sizeof(T) == 4 && has_aligned_elements(part, steps);
  this_thread().last = Kernel::kPlannedColumns;
  // The sweep can add up only the columns that one warp holds.
  if (steps.sums_out && part.out.data && (!sums || steps.count > kWarp)) {
    sum_over_columns(launcher, plan, part, steps, may_stage);
    if (!sums) return;
    part.out.data = nullptr;
  }
  if constexpr (sizeof(T) == 4) {
    if (may_stage && sums && part.space.ndim <= 2) {
      const SweepTiling tiling = tile_sweep(device, plan, part, steps, true, is_ordered);
      if (takes(device, Kernel::kColumnSums, tiling))
        return launch_sweep(launcher, tiling, plan, part, steps, sums);
    } else if (may_stage && !sums && steps.shares_x) {
      const ColumnGrid tiling = tile_values(device, plan, part, steps);
      if (takes(device, Kernel::kValues, tiling))
        return launch_values(launcher, tiling, plan, part, steps.count);
    } else if (may_stage && !sums) {
      const ChannelTiling tiling = tile_channels(device, plan, part, steps);
      if (takes(device, Kernel::kChannels, tiling))
        return launch_channels(launcher, tiling, plan, part, steps.count);
    }
  }
  const SweepTiling tiling = tile_sweep(device, plan, part, steps, false, sums && is_ordered);
  launch_sweep(launcher, tiling, plan, part, steps, sums);
}

}  // namespace

void run_columns(const ColumnCall& call, const pace_context& context) {
  const Launcher launcher(context);
  const pace_table& table = call.table;
  const pace_dtype dtype = call.positions.dtype();
  char* const workspace = static_cast<char*>(context.workspace);
  double* sums = nullptr;
  if (call.grad_coeffs.first.data) {
    sums = reinterpret_cast<double*>(workspace + (table.plan ? 0 : plan_bytes(table, dtype)));
    launcher.clear(sums, most_column_sums(table) * sizeof(double));
  }
  with_arithmetic(table.coeffs_dtype, dtype, [&](auto zero) {
    using T = decltype(zero);
    if (!table.plan) launch_prepare<T>(launcher, table, dtype, workspace);
    const auto plan = PlanRef<T>::of(table, table.plan ? table.plan : workspace);
    call.positions.for_each_part([&](const Elements& part) {
      run_part(launcher, plan, part, call.steps, sums, context.flags & PACE_DETERMINISTIC);
    });
    if (sums) launch_column_totals(launcher, plan, sums, call.grad_coeffs);
  });
}

}  // namespace pace::cuda
