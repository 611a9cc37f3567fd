#include "cuda/rows/held_row.cuh"
#include "cuda/rows/quick_exp.cuh"
#include "cuda/rows/row_scale.cuh"

namespace pace::cuda {
namespace {

// 16-bit rows are held as floats once exponentiated, which takes more registers.
template <pace_dtype kDtype>
constexpr int kMostThreads = kDtype == PACE_FLOAT32 ? kResidentThreads : 896;
constexpr int kSlots = 5;

template <pace_dtype kDtype>
__global__ void __launch_bounds__(kMostThreads<kDtype>)
    held_softmax_kernel(const __grid_constant__ HeldRows rows,
                        const __grid_constant__ Staging<float> staging,
                        const __grid_constant__ PlanRef<float> reciprocal_plan) {
  const StagedScale<Mode::kReciprocal> reciprocal{reciprocal_plan};
  char* const shared = shared_memory() + reciprocal.bytes();
  auto* const quick = reinterpret_cast<QuickExp::Storage*>(shared + staging.bytes());
  RowShare<kDtype, kSlots> share(rows, reinterpret_cast<float*>(quick + 1));
  reciprocal.stage();
  staging.stage(shared);
  finish_staging();
  const auto run = [&](auto table) {
    const SoftmaxExp<decltype(table), float> exp(table);
    share.for_each([&](auto& row) { softmax_row<float>(row, exp, exp.unit(), reciprocal); });
  };
  ArrangedTable<float> table = staging.table(shared);
  table.order = 0;
  table.switches.hardware = false;
  if (QuickExp::rearrange(table, staging.plan.layout.pieces, *quick))
    return run(QuickExp(table, *quick));
  run(table);
}

}  // namespace

bool launch_held_softmax(const Launcher& launcher, const SoftmaxPlans<float>& plans,
                         const Elements& starts, const Line& line) {
  const int scale_bytes = StagedScale<Mode::kReciprocal>{plans.reciprocal}.bytes();
  const int64_t data_bytes = starts.space.count * line.width * size_of(starts.dtype);
  const auto staging = Staging<float>::of(launcher.device(), plans.exp, scale_bytes, data_bytes);
  const auto choose = [](auto known) {
    constexpr pace_dtype kDtype = decltype(known)::value;
    return held_kernel(held_softmax_kernel<kDtype>, kSlots, kMostThreads<kDtype>);
  };
  return launch_held(launcher, starts, line,
                     scale_bytes + staging.bytes() + sizeof(QuickExp::Storage), choose, staging,
                     plans.reciprocal);
}

}  // namespace pace::cuda
