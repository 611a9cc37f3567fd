// Softmax on rows that are held in registers.
#include "cuda/rows/grid_exp.cuh"
#include "cuda/rows/held_row.cuh"
#include "cuda/rows/row_scale.cuh"

namespace pace::cuda {
namespace {

template <pace_dtype kDtype, bool kGrid>
constexpr RowCapacity kCapacity = held_softmax_capacity(kDtype, kGrid);

// Shared memory holds the folds' scratch, the exp table, and then the reciprocal.
template <pace_dtype kDtype, bool kGrid>
__global__ void __launch_bounds__(kCapacity<kDtype, kGrid>.threads)
    held_softmax_kernel(const __grid_constant__ HeldRows rows,
                        const __grid_constant__ SoftmaxPlans<float> plans, const int copies_log2,
                        const int reciprocal_offset) {
  RowShare<kDtype, kCapacity<kDtype, kGrid>.slots> share(rows);
  char* const shared = shared_memory() + kFoldScratchBytes;
  const StagedScale<Mode::kReciprocal> reciprocal{plans.reciprocal, reciprocal_offset};
  reciprocal.stage();
  const auto run = [&](const auto& exp) {
    share.for_each([&](auto& row) { softmax_row<float>(row, exp, exp.unit(), reciprocal); });
  };
  if constexpr (kGrid) {
    GridExp::stage(plans.exp, shared);
    finish_staging();
    run(GridExp(plans.exp, plans.grid_map, shared));
  } else {
    Staging<float> staging{plans.exp, copies_log2};
    staging.plan.order = 0;
    staging.stage(shared);
    finish_staging();
    run(SoftmaxExp<NarrowableTable, float>({staging.table(shared), plans.exp.format}));
  }
}

}  // namespace

void launch_held_softmax(const Launcher& launcher, const Choice& choice,
                         const SoftmaxPlans<float>& plans, const Elements& starts,
                         const Line& line) {
  const bool grid = choice.kernel == Kernel::kHeldGrid;
  const auto kernel = with_held_dtype(starts.dtype, [&](auto known) {
    constexpr pace_dtype kDtype = decltype(known)::value;
    return grid ? held_softmax_kernel<kDtype, true> : held_softmax_kernel<kDtype, false>;
  });
  launch_held(launcher, kernel, held_softmax_capacity(starts.dtype, grid), choice, starts, line,
              plans, choice.copies_log2,
              int(choice.shared_bytes - plans.reciprocal.layout.answers_offset));
}

}  // namespace pace::cuda
