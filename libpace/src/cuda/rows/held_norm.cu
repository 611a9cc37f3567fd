// The norms on rows that are held in registers.
#include "cuda/rows/held_row.cuh"
#include "cuda/rows/row_scale.cuh"

namespace pace::cuda {
namespace {

template <pace_dtype kDtype>
__global__ void __launch_bounds__(kHeldNormCapacity.threads)
    held_norm_kernel(const __grid_constant__ HeldRows rows,
                     const __grid_constant__ NormPlan<float> plan, const float per_column) {
  const StagedScale<Mode::kRsqrt> rsqrt{plan.rsqrt, kFoldScratchBytes};
  RowShare<kDtype, kHeldNormCapacity.slots> share(rows);
  rsqrt.stage();
  finish_staging();
  share.for_each([&](auto& row) { normalize_row(row, per_column, plan.norm, rsqrt); });
}

}  // namespace

void launch_held_norm(const Launcher& launcher, const Choice& choice, const NormPlan<float>& plan,
                      const Elements& starts, const Line& line) {
  const auto kernel = with_held_dtype(
      starts.dtype, [](auto known) { return &held_norm_kernel<decltype(known)::value>; });
  launch_held(launcher, kernel, kHeldNormCapacity, choice, starts, line, plan,
              1 / float(line.width));
}

}  // namespace pace::cuda
