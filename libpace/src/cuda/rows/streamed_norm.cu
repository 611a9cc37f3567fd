// The norms and their gradients on streamed rows.
//
// For the weight's and the bias's gradients, a thread adds up its own columns over all its rows.
// Each block then leaves one set of sums in the workspace, and a last kernel adds those up. No
// order depends on timing, so the bits repeat.
#include "cuda/rows/row_scale.cuh"
#include "cuda/rows/streamed_row.cuh"

namespace pace::cuda {
namespace {

template <class S, class T>
__global__ void __launch_bounds__(kResidentThreads)
    streamed_norm_kernel(const __grid_constant__ StreamedRows rows,
                         const __grid_constant__ NormPlan<T> plan, const T per_column) {
  RowStream<S, T> stream(rows);
  stream.for_each_row([&] {
    StreamedRow<S, T> row{stream};
    normalize_row(row, per_column, plan.norm,
                  [&](T variance) { return row_scale<Mode::kRsqrt>(plan.rsqrt, variance).value; });
  });
}

// A set of sums has an array for the weight, for the bias, or for both. An array holds the first
// words of all packs and then their second words, if any, so neighbouring threads share no bank.
template <class T>
struct ColumnSums {
  T* workspace;  // a set for each block
  int64_t packs;
  int pack_size;
  bool for_weight, for_bias;
  bool continued;  // from an earlier launch

  PACE_HD int arrays() const { return for_weight + for_bias; }
  PACE_HD int64_t array_size() const { return packs * pack_size; }
  PACE_HD int64_t set_size() const { return arrays() * array_size(); }

  // Where an array has this column, counted from the start of the first pack.
  template <int kPackSize>
  PACE_HD int64_t index(uint64_t column) const {
    constexpr int kSlots = Word<T>::kSlots;
    return (column % kPackSize / kSlots * packs + column / kPackSize) * kSlots + column % kSlots;
  }

  template <int kPackSize>
  PACE_DEVICE void add(T* array, uint64_t pack, const T (&terms)[kPackSize]) const {
    PACE_EACH(half, kPackSize / Word<T>::kSlots) {
      Word<T>* const place = reinterpret_cast<Word<T>*>(array) + half * packs + pack;
      Word<T> word = *place;
      PACE_EACH(s, Word<T>::kSlots) word.slot[s] += terms[half * Word<T>::kSlots + s];
      *place = word;
    }
  }
};

// `own` is the set of sums for this thread's rows, whose packs start `lead` columns early.
template <class S, class T>
PACE_DEVICE void norm_backward(RowStream<S, T>& stream, const NormPlan<T>& plan, T per_column,
                               const ColumnSums<T>& sums, T* own, int lead) {
  using Gradient = NormGradient<T>;
  constexpr int N = kPackSize<S>;
  const Norm& norm = plan.norm;
  StreamedRow<S, T> row{stream};
  const Deviation<T> deviation_of = find_deviation(row, per_column, norm);
  const auto read = [&](auto span, auto& deviation, auto& grad, auto& weighted) {
    stream.read(span, deviation, grad);
    PACE_EACH(e, N) deviation[e] = deviation_of(deviation[e]), weighted[e] = 1;
    stream.pad(span, T(0), deviation);
    if (norm.weight.data) stream.read(span, norm.weight, weighted);
    PACE_EACH(e, N) weighted[e] *= grad[e];
  };
  typename Gradient::Sums totals;
  stream.template fold<Sum<T>, true>(norm.centred, totals, [&](auto span, auto& part) {
    T deviation[N], grad[N], weighted[N];
    read(span, deviation, grad, weighted);
    PACE_EACH(e, N) Gradient::add(part, deviation[e], weighted[e]);
  });
  const auto scale =
      row_scale<Mode::kRsqrt>(plan.rsqrt, Gradient::rsqrt_input(totals, per_column, norm));
  const Gradient gradient(totals, per_column, norm, scale.value, scale.slope);
  stream.template each<true>(!norm.centred, [&](auto span) {
    T deviation[N], grad[N], values[N];
    read(span, deviation, grad, values);
    PACE_EACH(e, N) values[e] = gradient(deviation[e], values[e]);
    if (stream.has_out()) stream.write(span, values);
    const uint64_t pack = uint64_t(span.column + lead) / N;
    if (sums.for_bias) sums.add(own + sums.for_weight * sums.array_size(), pack, grad);
    PACE_EACH(e, N) grad[e] *= gradient.normalized(deviation[e]);
    if (sums.for_weight) sums.add(own, pack, grad);
  });
}

// After the team's scratch, shared memory has a set of sums and a lead for each of the block's
// rows. A row too wide for that has the block to itself, and sums straight into the workspace.
template <class S, class T>
__global__ void __launch_bounds__(kResidentThreads)
    norm_backward_kernel(const __grid_constant__ StreamedRows rows,
                         const __grid_constant__ NormPlan<T> plan, const T per_column,
                         const __grid_constant__ ColumnSums<T> sums) {
  constexpr int N = kPackSize<S>;
  RowStream<S, T> stream(rows);
  const bool in_shared = rows.tiling.sums_in_shared;
  const int sets = rows.tiling.rows_per_block;
  T* const result = sums.workspace + blockIdx.x * sums.set_size();
  T* const shared = reinterpret_cast<T*>(shared_memory() + rows.tiling.scratch_bytes);
  int* const leads = reinterpret_cast<int*>(shared + sets * sums.set_size());
  const int lead = in_shared ? stream.first_lead() : sums.arrays() ? 0 : -1;
  if (in_shared || !sums.continued) {
    auto* words = reinterpret_cast<Word<T>*>(in_shared ? shared : result);
    for (int64_t i = threadIdx.x; i < sets * sums.set_size() / Word<T>::kSlots; i += blockDim.x)
      words[i] = {};
  }
  if (in_shared && stream.is_first_member()) leads[stream.row_in_block()] = lead;
  __syncthreads();
  T* const own = in_shared ? shared + stream.row_in_block() * sums.set_size() : result;
  stream.for_each_row([&] { norm_backward(stream, plan, per_column, sums, own, lead); }, lead);
  if (!in_shared) return;
  __syncthreads();
  for (int array = 0; array < sums.arrays(); ++array) {
    const int offset = array * sums.array_size();
    for (int column = threadIdx.x; column < stream.width(); column += blockDim.x) {
      T* const place = result + offset + sums.template index<N>(column);
      T total = sums.continued ? *place : 0;
      PACE_NO_UNROLL
      for (int set = 0; set < sets; ++set)
        total +=
            shared[set * sums.set_size() + offset + sums.template index<N>(column + leads[set])];
      *place = total;
    }
  }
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
    const T* column = sums.workspace + array * sums.array_size() +
                      sums.template index<kPackSize<S>>(first + lane);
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
  const auto kernel = with_streamed_type<T>(
      starts.dtype, [](auto stored) { return &streamed_norm_kernel<decltype(stored), T>; });
  const StreamTiling tiling =
      tile_streams(launcher.device_with_clusters(), starts, line, sizeof(T), 0, 0);
  launcher.launch(kernel, tiling.grid, {starts, line, tiling}, plan, 1 / T(line.width));
}

template <class T>
void launch_norm_backward(const Launcher& launcher, const NormPlan<T>& plan,
                          const NormGradients& results, const Geometry& geometry, const Line& line,
                          T* workspace) {
  with_streamed_type<T>(geometry.dtype(), [&](auto stored) {
    using S = decltype(stored);
    ColumnSums<T> sums{workspace,
                       most_packs(line.width, kPackSize<S>),
                       kPackSize<S>,
                       results.weight.data != nullptr,
                       results.bias.data != nullptr,
                       false};
    int sets = 0;
    geometry.for_each_part([&](const Elements& starts) {
      const StreamTiling tiling =
          tile_streams(launcher.device_with_clusters(), starts, line, sizeof(T), 0, sums.arrays());
      launcher.launch(norm_backward_kernel<S, T>, tiling.grid, {starts, line, tiling}, plan,
                      1 / T(line.width), sums);
      sets = tiling.grid.blocks;
      sums.continued = true;
    });
    if (!results.any()) return;
    const int blocks = int(ceil_div<int64_t>(line.width, kWarp)) * sums.arrays();
    launcher.launch(add_sets_kernel<S, T>, {blocks, kWarp * kWarp, 0, true}, sums, sets, line.width,
                    results);
  });
}

template void launch_streamed_norm(const Launcher&, const NormPlan<float>&, const Elements&,
                                   const Line&);
template void launch_streamed_norm(const Launcher&, const NormPlan<double>&, const Elements&,
                                   const Line&);
template void launch_norm_backward(const Launcher&, const NormPlan<float>&, const NormGradients&,
                                   const Geometry&, const Line&, float*);
template void launch_norm_backward(const Launcher&, const NormPlan<double>&, const NormGradients&,
                                   const Geometry&, const Line&, double*);

}  // namespace pace::cuda
