#include "cuda/held_row.cuh"
#include "cuda/row_scale.cuh"
#include "cuda/staging.cuh"

namespace pace::cuda {
namespace {

template <class S, int kBlocks>
__global__ void __launch_bounds__(kMostRowThreads, kBlocks)
    held_softmax_kernel(const __grid_constant__ HeldRows rows,
                        const __grid_constant__ Staging<float> staging,
                        const __grid_constant__ PlanRef<float> reciprocal) {
  ArrangedTable<float> table = staged_table(staging);
  table.switches.hardware = false;
  const SoftmaxExp<ArrangedTable<float>, float> exp(table);
  HeldRow<S> row(rows, reinterpret_cast<float*>(shared_memory() + staging.bytes()));
  row.for_each(
      [&] { softmax_row<float>(row, exp, [&](float sum) { return row_scale(reciprocal, sum); }); });
}

}  // namespace

bool launch_held_softmax(const Launcher& launcher, const SoftmaxPlans<float>& plans,
                         const Elements& starts, const Line& line) {
  const int64_t data_bytes = starts.space.count * line.width * size_of(starts.dtype);
  const auto staging = Staging<float>::of(launcher.device(), plans.exp, 0, data_bytes);
  return with_held_rows(launcher.device(), starts, line, staging.bytes(),
                        [&](auto stored, const HeldRows& rows, Grid grid) {
                          launcher.launch(knob("TIGHT", 0)
                                              ? held_softmax_kernel<decltype(stored), 2>
                                              : held_softmax_kernel<decltype(stored), 1>,
                                          grid, rows, staging, plans.reciprocal);
                        });
}

}  // namespace pace::cuda
