// Softmax and its gradient on rows that are held in registers.
#include "cuda/rows/grid_exp.cuh"
#include "cuda/rows/held_row.cuh"
#include "cuda/rows/row_scale.cuh"

namespace pace::cuda {
namespace {

template <pace_dtype kDtype, HeldSoftmax kBuild>
constexpr RowCapacity kCapacity = softmax_capacity(kElementSize<kDtype>, kBuild);

// Shared memory holds the group's scratch, the exp table, and then the reciprocal.
template <pace_dtype kDtype, HeldSoftmax kBuild>
__global__ void __launch_bounds__(kCapacity<kDtype, kBuild>.threads)
    held_softmax_kernel(const __grid_constant__ HeldRows rows,
                        const __grid_constant__ SoftmaxPlans<float> plans, const int copies_log2,
                        const int reciprocal_offset) {
  constexpr bool kGrid = kBuild != HeldSoftmax::kAnyExp,
                 kBackward = kBuild == HeldSoftmax::kBackward;
  HeldRow<kDtype, kCapacity<kDtype, kBuild>.slots, kBackward> share(rows);
  char* const shared = shared_memory() + kGroupScratchBytes;
  const StagedScale<Mode::kReciprocal, kGrid> reciprocal{plans.reciprocal, reciprocal_offset};
  reciprocal.stage();
  const auto run = [&](const auto& exp) {
    share.for_each_row([&] {
      if constexpr (kBackward) {
        softmax_backward(share, exp, [&](float sum) { return reciprocal.with_slope(sum); });
      } else {
        ShareRow<decltype(share)> row(share);
        softmax_row<float>(row, exp, exp.factor(), reciprocal);
      }
    });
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
  const auto kernel = with_held_dtype(starts.dtype, [&](auto known) {
    constexpr pace_dtype kDtype = decltype(known)::value;
    switch (choice.build) {
      case HeldSoftmax::kGrid:
        return &held_softmax_kernel<kDtype, HeldSoftmax::kGrid>;
      case HeldSoftmax::kLong:
        return &held_softmax_kernel<kDtype, HeldSoftmax::kLong>;
      case HeldSoftmax::kBackward:
        return &held_softmax_kernel<kCoarse<kDtype>, HeldSoftmax::kBackward>;
      case HeldSoftmax::kAnyExp:
        break;
    }
    return &held_softmax_kernel<kCoarse<kDtype>, HeldSoftmax::kAnyExp>;
  });
  launch_held(launcher, kernel, softmax_capacity(size_of(starts.dtype), choice.build), choice,
              starts, line, plans, choice.copies_log2,
              int(choice.shared_bytes - plans.reciprocal.layout.answers_offset));
}

}  // namespace pace::cuda
