// The norms and their gradients on streamed rows.
#include "cuda/rows/column_sums.cuh"
#include "cuda/rows/row_scale.cuh"
#include "cuda/rows/streamed_row.cuh"

namespace pace::cuda {
namespace {

template <class S, class T>
__global__ void __launch_bounds__(kResidentThreads)
    streamed_norm_kernel(const __grid_constant__ StreamedRows rows,
                         const __grid_constant__ NormPlan<T> plan, const T per_column) {
  StreamedRow<S, T> stream(rows);
  stream.for_each_row([&] {
    ShareRow<StreamedRow<S, T>> row(stream);
    normalize_row(row, per_column, plan.norm,
                  [&](T variance) { return row_scale<Mode::kRsqrt>(plan.rsqrt, variance).value; });
  });
}

// A row whose sums do not fit in shared memory has the block to itself, and adds straight to the
// block's set in the workspace.
template <class S, class T>
__global__ void __launch_bounds__(kResidentThreads)
    streamed_norm_backward_kernel(const __grid_constant__ StreamedRows rows,
                                  const __grid_constant__ NormPlan<T> plan, const T per_column,
                                  const __grid_constant__ ColumnSums<T> sums) {
  StreamedRow<S, T> stream(rows);
  const SharedSums<T, kPackSize<S>> shared(sums, shared_memory() + rows.tiling.scratch_bytes,
                                           rows.tiling.rows_per_block);
  const bool in_shared = rows.tiling.sums_in_shared;
  if (!in_shared && !sums.continued) clear_sums(sums.of_block(blockIdx.x), sums.set_size());
  const OwnSums<T, kPackSize<S>> own =
      in_shared ? shared.begin(stream)
                : OwnSums<T, kPackSize<S>>{sums, sums.of_block(blockIdx.x), 0};
  __syncthreads();
  const auto rsqrt = [&](T variance) { return row_scale<Mode::kRsqrt>(plan.rsqrt, variance); };
  stream.for_each_row([&] { norm_backward(stream, plan.norm, per_column, rsqrt, own); },
                      sums.arrays() ? own.lead : -1);
  if (in_shared) shared.finish(int(stream.width()));
}

// A block takes a warp's width of columns, and its warps share out the sets.
template <class S, class T>
__global__ void add_sets_kernel(const ColumnSums<T> sums, const int sets, const int64_t width,
                                const NormGradients results) {
  __shared__ T partial[kWarp][kWarp + 1];
  wait_for_previous_kernel();
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int array = blockIdx.x % sums.arrays();
  const int64_t first = int64_t(blockIdx.x / sums.arrays()) * kWarp;
  T total = 0;
  if (first + lane < width) {
    const T* column = sums.workspace + array * sums.packs * kPackSize<S> +
                      sum_index<T, kPackSize<S>>(sums.packs, first + lane);
    PACE_UNROLL_BY(4)
    for (int set = warp; set < sets; set += kWarp) total += column[set * sums.set_size()];
  }
  partial[warp][lane] = total;
  __syncthreads();
  total = sum_over_lanes(partial[lane][warp], kWarp);
  const Columns result = array == 0 && sums.for_weight ? results.weight : results.bias;
  if (lane == 0 && first + warp < width) store(result.at(first + warp), result.dtype, total);
}

}  // namespace

template <class T>
void launch_streamed_norm(const Launcher& launcher, const NormPlan<T>& plan, const Elements& starts,
                          const Line& line) {
  const StreamTiling tiling =
      tile_streams(launcher.device_with_clusters(), starts, line, sizeof(T), 0, 0);
  with_streamed_type<T>(starts.dtype, [&](auto stored) {
    using S = decltype(stored);
    launcher.launch(streamed_norm_kernel<S, T>, tiling.grid, streamed_rows<S>(starts, line, tiling),
                    plan, 1 / T(line.width));
  });
}

template <class T>
int launch_streamed_norm_backward(const Launcher& launcher, const NormPlan<T>& plan,
                                  const ColumnSums<T>& sums, const Elements& starts,
                                  const Line& line) {
  const StreamTiling tiling =
      tile_streams(launcher.device_with_clusters(), starts, line, sizeof(T), 0, sums.arrays());
  with_streamed_type<T>(starts.dtype, [&](auto stored) {
    using S = decltype(stored);
    launcher.launch(streamed_norm_backward_kernel<S, T>, tiling.grid,
                    streamed_rows<S>(starts, line, tiling), plan, 1 / T(line.width), sums);
  });
  return tiling.grid.blocks;
}

template <class T>
void launch_column_totals(const Launcher& launcher, const ColumnSums<T>& sums, int sets,
                          pace_dtype dtype, int64_t width, const NormGradients& results) {
  const auto kernel = with_streamed_type<T>(
      dtype, [](auto stored) { return &add_sets_kernel<decltype(stored), T>; });
  const int blocks = int(ceil_div<int64_t>(width, kWarp)) * sums.arrays();
  launcher.launch(kernel, {blocks, kWarp * kWarp, 0, true}, sums, sets, width, results);
}

template void launch_streamed_norm(const Launcher&, const NormPlan<float>&, const Elements&,
                                   const Line&);
template int launch_streamed_norm_backward(const Launcher&, const NormPlan<float>&,
                                           const ColumnSums<float>&, const Elements&, const Line&);
template void launch_column_totals(const Launcher&, const ColumnSums<float>&, int, pace_dtype,
                                   int64_t, const NormGradients&);
template void launch_streamed_norm(const Launcher&, const NormPlan<double>&, const Elements&,
                                   const Line&);
template int launch_streamed_norm_backward(const Launcher&, const NormPlan<double>&,
                                           const ColumnSums<double>&, const Elements&, const Line&);
template void launch_column_totals(const Launcher&, const ColumnSums<double>&, int, pace_dtype,
                                   int64_t, const NormGradients&);

}  // namespace pace::cuda
