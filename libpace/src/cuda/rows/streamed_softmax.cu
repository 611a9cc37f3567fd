// Softmax and its gradient on streamed rows.
#include "cuda/rows/grid_exp.cuh"
#include "cuda/rows/row_scale.cuh"
#include "cuda/rows/streamed_row.cuh"

namespace pace::cuda {
namespace {

template <class S, class T, bool kGrid, bool kBackward>
__global__ void __launch_bounds__(kResidentThreads)
    streamed_softmax_kernel(const __grid_constant__ StreamedRows rows,
                            const __grid_constant__ SoftmaxPlans<T> plans) {
  StreamedRow<S, T, kGrid && !kBackward> stream(rows);
  const auto reciprocal = [&](T sum) {
    return row_scale<Mode::kReciprocal>(plans.reciprocal, sum);
  };
  const auto run = [&](const auto& exp) {
    stream.for_each_row([&] {
      if constexpr (kBackward) {
        softmax_backward(stream, exp, reciprocal);
      } else {
        ShareRow<decltype(stream)> row(stream);
        softmax_row<T>(row, exp, exp.factor(), [&](T sum) { return reciprocal(sum).value; });
      }
    });
  };
  if constexpr (kGrid) {
    char* const shared = shared_memory() + rows.tiling.scratch_bytes;
    GridExp::stage(plans.exp, shared);
    finish_staging();
    run(GridExp(plans.exp, plans.grid_map, shared));
  } else {
    PlannedTable<T> table(plans.exp);
    table.order = table.plan.order = 0;
    run(SoftmaxExp<PlannedTable<T>, T>(table));
  }
}

template <class S, class T, bool kGrid>
auto kernel_for(bool backward) {
  return backward ? streamed_softmax_kernel<S, T, kGrid, true>
                  : streamed_softmax_kernel<S, T, kGrid, false>;
}

}  // namespace

template <class T>
void launch_streamed_softmax(const Launcher& launcher, const Choice& choice,
                             const SoftmaxPlans<T>& plans, const Elements& starts,
                             const Line& line) {
  const bool backward = starts.grad.data;
  const StreamTiling tiling = tile_streams(launcher.device_with_clusters(), starts, line, sizeof(T),
                                           choice.shared_bytes, 0);
  with_streamed_type<T>(starts.dtype, [&](auto stored) {
    using S = decltype(stored);
    auto kernel = kernel_for<S, T, false>(backward);
    if constexpr (sizeof(T) == 4) {
      if (choice.kernel == Kernel::kStreamedGrid) kernel = kernel_for<S, T, true>(backward);
    }
    launcher.launch(kernel, tiling.grid, streamed_rows<S>(starts, line, tiling), plans);
  });
}

template void launch_streamed_softmax(const Launcher&, const Choice&, const SoftmaxPlans<float>&,
                                      const Elements&, const Line&);
template void launch_streamed_softmax(const Launcher&, const Choice&, const SoftmaxPlans<double>&,
                                      const Elements&, const Line&);

}  // namespace pace::cuda
