// The norms and their gradients on rows that are held in registers.
#include "cuda/rows/column_sums.cuh"
#include "cuda/rows/held_row.cuh"
#include "cuda/rows/row_scale.cuh"

namespace pace::cuda {
namespace {

template <pace_dtype kDtype>
constexpr int kBackwardSlots = norm_backward_capacity(kElementSize<kDtype>).slots;

// Shared memory holds the group's scratch, the rsqrt, and then any sums.
template <pace_dtype kDtype, bool kUsual>
__global__ void __launch_bounds__(kNormCapacity.threads)
    held_norm_kernel(const __grid_constant__ HeldRows rows,
                     const __grid_constant__ NormPlan<float> plan, const float per_column) {
  HeldRow<kDtype, kNormCapacity.slots, false> share(rows);
  const StagedScale<Mode::kRsqrt, kUsual> rsqrt{plan.rsqrt, kGroupScratchBytes};
  rsqrt.stage();
  finish_staging();
  share.for_each_row([&] {
    ShareRow<decltype(share)> row(share);
    normalize_row(row, per_column, plan.norm, rsqrt);
  });
}

template <pace_dtype kDtype>
__global__ void __launch_bounds__(kResidentThreads)
    held_norm_backward_kernel(const __grid_constant__ HeldRows rows,
                              const __grid_constant__ NormPlan<float> plan, const float per_column,
                              const __grid_constant__ ColumnSums<float> sums) {
  HeldRow<kDtype, kBackwardSlots<kDtype>, true, true> share(rows);
  const StagedScale<Mode::kRsqrt, true> rsqrt{plan.rsqrt, kGroupScratchBytes};
  rsqrt.stage();
  const SharedSums<float, kPackBytes / kElementSize<kDtype>> shared(
      sums, shared_memory() + kGroupScratchBytes + plan.rsqrt.layout.answers_offset,
      rows.tiling.rows_per_block);
  const auto own = shared.begin(share);
  finish_staging();
  share.for_each_row([&] {
    norm_backward(
        share, plan.norm, per_column, [&](float variance) { return rsqrt.with_slope(variance); },
        own);
  });
  shared.finish(rows.width);
}

}  // namespace

void launch_held_norm(const Launcher& launcher, const Choice& choice, const NormPlan<float>& plan,
                      const Elements& starts, const Line& line) {
  const auto kernel = with_held_dtype(starts.dtype, [&](auto known) {
    constexpr pace_dtype kDtype = decltype(known)::value;
    return choice.usual_scale ? &held_norm_kernel<kDtype, true>
                              : &held_norm_kernel<kCoarse<kDtype>, false>;
  });
  launch_held(launcher, kernel, kNormCapacity, choice, starts, line, plan, 1 / float(line.width));
}

int launch_held_norm_backward(const Launcher& launcher, const Choice& choice,
                              const NormPlan<float>& plan, const ColumnSums<float>& sums,
                              const Elements& starts, const Line& line) {
  const auto kernel = with_held_dtype(
      starts.dtype, [](auto known) { return &held_norm_backward_kernel<decltype(known)::value>; });
  const RowTiling tiling =
      tile_norm_backward(launcher.device(), starts, line, choice.shared_bytes, sums.arrays());
  launcher.launch(kernel, tiling.grid, held_rows(starts, line, tiling), plan, 1 / float(line.width),
                  sums);
  return tiling.grid.blocks;
}

}  // namespace pace::cuda
