#include "cuda/held_row.cuh"
#include "cuda/row_scale.cuh"
#include "cuda/staging.cuh"

namespace pace::cuda {
namespace {

template <class S, int kBlocks>
__global__ void __launch_bounds__(kMostRowThreads, kBlocks)
    held_norm_kernel(const __grid_constant__ HeldRows rows,
                     const __grid_constant__ NormPlan<float> plan, const float per_column) {
  HeldRow<S> row(rows, reinterpret_cast<float*>(shared_memory()));
  row.for_each([&] {
    normalize_row(row, per_column, plan.norm,
                  [&](float variance) { return row_scale(plan.rsqrt, variance); });
  });
}

// Contiguous and aligned, in float32 or in x's element size.
bool can_be_held(const Columns& columns, pace_dtype x_dtype) {
  const int size = size_of(columns.dtype);
  return !columns.data || ((size == 4 || size == size_of(x_dtype)) && columns.step == size &&
                           uintptr_t(columns.data) % size == 0);
}

}  // namespace

bool launch_held_norm(const Launcher& launcher, const NormPlan<float>& plan, const Elements& starts,
                      const Line& line) {
  if (!can_be_held(plan.norm.weight, starts.dtype) || !can_be_held(plan.norm.bias, starts.dtype))
    return false;
  return with_held_rows(launcher.device(), starts, line, 0,
                        [&](auto stored, const HeldRows& rows, Grid grid) {
                          launcher.launch(knob("TIGHT", 0) ? held_norm_kernel<decltype(stored), 2>
                                                           : held_norm_kernel<decltype(stored), 1>,
                                          grid, rows, plan, 1 / float(line.width));
                        });
}

}  // namespace pace::cuda
