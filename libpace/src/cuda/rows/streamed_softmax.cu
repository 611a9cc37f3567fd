// Softmax and its gradient on streamed rows.
#include "cuda/rows/grid_exp.cuh"
#include "cuda/rows/row_scale.cuh"
#include "cuda/rows/streamed_row.cuh"

namespace pace::cuda {
namespace {

template <class S, class T, class Exp>
PACE_DEVICE void softmax_backward(RowStream<S, T>& stream, const Exp& exp,
                                  const PlanRef<T>& reciprocal) {
  using Gradient = SoftmaxGradient<T>;
  constexpr int N = kPackSize<S>;
  const T greatest = StreamedRow<S, T>{stream}.fold(Greatest<T>{});
  // Calls visit(e, weight, slope, grad, is_greatest) for each column of the span.
  const auto each_column = [&](auto span, auto visit) {
    T x[N], grad[N], weight[N], slope[N];
    stream.read(span, x, grad);
    stream.pad(span, -kInfinity<T>, x);
    PACE_EACH(e, N) weight[e] = x[e];
    exp.with_slopes(greatest, weight, slope);
    PACE_EACH(e, N) visit(e, weight[e], slope[e], grad[e], x[e] == greatest);
  };
  typename Gradient::Sums sums;
  stream.template fold<Sum<T>, true>(true, sums, [&](auto span, auto& part) {
    each_column(span, [&](int, T weight, T slope, T grad, bool is_greatest) {
      Gradient::add(part, weight, slope, grad, is_greatest);
    });
  });
  const auto scale = row_scale<Mode::kReciprocal>(reciprocal, sums[Gradient::kWeights]);
  const Gradient gradient(sums, scale.value, scale.slope);
  stream.template each<true>(false, [&](auto span) {
    T grad_x[N];
    each_column(span, [&](int e, T, T slope, T grad, bool is_greatest) {
      grad_x[e] = gradient(slope, grad, is_greatest);
    });
    stream.write(span, grad_x);
  });
}

template <class S, class T, bool kGrid, bool kBackward>
__global__ void __launch_bounds__(kResidentThreads)
    streamed_softmax_kernel(const __grid_constant__ StreamedRows rows,
                            const __grid_constant__ SoftmaxPlans<T> plans) {
  RowStream<S, T> stream(rows);
  const auto run = [&](const auto& exp) {
    stream.for_each_row([&] {
      if constexpr (kBackward) {
        softmax_backward(stream, exp, plans.reciprocal);
      } else {
        StreamedRow<S, T> row{stream};
        softmax_row<T>(row, exp, exp.unit(), [&](T sum) {
          return row_scale<Mode::kReciprocal>(plans.reciprocal, sum).value;
        });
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
  const auto kernel = with_streamed_type<T>(starts.dtype, [&](auto stored) {
    using S = decltype(stored);
    if constexpr (sizeof(T) == 4) {
      if (choice.kernel == Kernel::kStreamedGrid) return kernel_for<S, T, true>(backward);
    }
    return kernel_for<S, T, false>(backward);
  });
  const StreamTiling tiling = tile_streams(launcher.device_with_clusters(), starts, line, sizeof(T),
                                           choice.shared_bytes, 0);
  launcher.launch(kernel, tiling.grid, {starts, line, tiling}, plans);
}

template void launch_streamed_softmax(const Launcher&, const Choice&, const SoftmaxPlans<float>&,
                                      const Elements&, const Line&);
template void launch_streamed_softmax(const Launcher&, const Choice&, const SoftmaxPlans<double>&,
                                      const Elements&, const Line&);

}  // namespace pace::cuda
