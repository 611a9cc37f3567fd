// Columns in any layout, and their coefficients' gradients: see SweepTiling.
#include "cuda/columns/shared.cuh"

namespace pace::cuda {
namespace {

// What a thread takes of a block's work.
struct Share {
  int first_column, column, lane, lanes;  // `lane` counts the threads of one column
  bool exists;
  int64_t first_chunk, chunk_step;

  PACE_DEVICE Share(const SweepTiling& tiling, int columns)
      : first_column(blockIdx.x % tiling.tiles << tiling.columns_log2),
        column(first_column + threadIdx.x % (1 << tiling.columns_log2)),
        lane(threadIdx.x >> tiling.columns_log2),
        lanes(blockDim.x >> tiling.columns_log2),
        exists(column < columns),
        first_chunk(blockIdx.x / tiling.tiles * tiling.chunk),
        chunk_step(gridDim.x / tiling.tiles * tiling.chunk) {
    column = smaller(column, columns - 1);
  }
};

// Runs the positions [begin, end) of the thread's column. `add` is as for differentiate_located,
// but for one element, and is called only if there are sums. A row is piece * stride + first_row.
template <int N, class S, class T, class Table, class Add>
PACE_DEVICE void sweep(const Table& table, int stride, int first_row, const Elements& part,
                       const ColumnSteps& steps, const Share& share, int64_t begin, int64_t end,
                       bool has_sums, Add add) {
  constexpr bool kIsGeneral = std::is_same_v<S, AnyStored>;
  const Space& space = part.space;
  // With at most two dimensions, a step of `lanes` positions is one of two distances in memory.
  const int64_t width = space.ndim == 1 ? INT32_MAX : space.width();
  const int across = int(share.lanes % width), down = int(share.lanes / width);
  for (int64_t start = begin; start < end; start += share.lanes * N) {
    const int64_t first = start + share.lane,
                  outer = space.ndim == 1 ? 0 : space.sizes[0].divide(first);
    const int left = share.exists ? int(end - first) : 0;
    const auto is_real = [&](int e) { return e * share.lanes < left; };
    bool wraps[N];
    int room =
        int(smaller<int64_t>(space.ndim == 1 ? width : (outer + 1) * width - first, INT32_MAX));
    PACE_EACH(e, N) {
      room -= across;
      wraps[e] = room <= 0;
      room += wraps[e] ? int(smaller<int64_t>(width, INT32_MAX)) : 0;
    }
    // A function that gives an operand's addresses, to be called for e = 0, 1, 2 and so on.
    const auto cursor = [&](const Operand& operand, int64_t step) {
      const int64_t* strides = operand.strides;
      const int64_t plain = across * strides[0] + down * strides[1];
      const int64_t wrapped = plain + strides[1] - width * strides[0];
      char* next = operand.data + share.column * step + (first - outer * width) * strides[0] +
                   outer * strides[1];
      return [&, step, plain, wrapped, next](int e) mutable {
        if (kIsGeneral)
          return space.address(operand, first + e * share.lanes) + share.column * step;
        char* const address = next;
        next += wraps[e] ? wrapped : plain;
        return address;
      };
    };
    Loaded<S> stored_x[N] = {}, stored_gate[N] = {};
    auto x_at = cursor(part.x, steps.x), gate_at = cursor(part.gate, steps.gate);
    PACE_EACH(e, N) {
      char *const x = x_at(e), *const gate = gate_at(e);
      if (is_real(e)) stored_x[e] = load_element<S>(x, part.dtype);
      if (is_real(e) && (!kIsGeneral || part.gate.data))
        stored_gate[e] = load_element<S>(gate, part.dtype);
    }
    T x[N], gate[N], t[N], y[N];
    int piece[N], row[N];
    widen_each(stored_x, part.dtype, x);
    widen_each(stored_gate, part.dtype, gate);
    locate(table, x, piece, t);
    PACE_EACH(e, N) row[e] = piece[e] * stride + first_row;
    if (has_sums) {
      differentiate_located(table, part.out.data, x, row, t, gate, y,
                            [&](int index, const int (&)[N], const Slots<T, N>& terms) {
                              PACE_EACH(e, N) {
                                Word<T> word;
                                PACE_EACH(s, Word<T>::kSlots) word.slot[s] = terms[s][e];
                                if (is_real(e)) add(piece[e], index, word);
                              }
                            });
    } else {
      evaluate_located(table, x, row, t, y);
      if (part.gate.data) apply_gate(part.dtype, table.order, gate, y);
    }
    if (!part.out.data) continue;
    if (steps.sums_out)
      PACE_EACH(e, N) y[e] = sum_over_lanes(share.exists ? y[e] : T(0), blockDim.x / share.lanes);
    const bool writes = !(steps.sums_out && share.column > 0);
    store_each<S>(
        y, part.dtype, [&](int e) { return writes && is_real(e); }, cursor(part.out, steps.out));
  }
}

template <class T>
__global__ void sweep_kernel(const PlanRef<T> plan, const SweepTiling tiling,
                             const __grid_constant__ Elements part, const ColumnSteps steps,
                             double* const sums) {
  const UnstagedColumns<T> table(plan);
  const Share share(tiling, steps.count);
  const int first_row = share.column * plan.layout.pieces;
  const int sums_per_row = SumsLayout<T>::under(table).sums_per_piece();
  const auto add = [&](int piece, int index, const Word<T>& word) {
    double* target = sums + int64_t(first_row + piece) * sums_per_row + index * Word<T>::kSlots;
    PACE_EACH(s, Word<T>::kSlots) atomicAdd(target + s, double(word.slot[s]));
  };
  for (int64_t begin = share.first_chunk; begin < part.space.count; begin += share.chunk_step) {
    const int64_t end = smaller(begin + tiling.chunk, part.space.count);
    sweep<2, AnyStored, T>(table, 1, first_row, part, steps, share, begin, end, sums, add);
  }
}

// Each thread sums in shared memory of its own, so it needs no atomics until a chunk ends.
template <class S>
__global__ void __launch_bounds__(256, 3)
    staged_sweep_kernel(const PlanRef<float> slope, const SweepTiling tiling,
                        const __grid_constant__ Elements part, const ColumnSteps steps,
                        double* const sums) {
  using Sum = Word<float>;
  const Share share(tiling, steps.count);
  const int width = 1 << tiling.columns_log2, slots = tiling.slots;
  const auto staged = stage_columns(slope, slots, [&](int slot) {
    return smaller(share.first_column + slot % width, steps.count - 1);
  });
  const int per_piece = SumsLayout<float>::under(staged).words_per_piece();
  const int words = slope.layout.pieces * per_piece;
  Sum* const all = reinterpret_cast<Sum*>(shared_memory() + slope.layout.words_offset +
                                          slots * slot_bytes(slope));
  Sum* const own = all + threadIdx.x;
  const auto add = [&](int piece, int index, const Sum& word) {
    Sum& target = own[(piece * per_piece + index) * blockDim.x];
    Sum total = target;
    PACE_EACH(s, Sum::kSlots) total.slot[s] += word.slot[s];
    target = total;
  };
  for (int64_t begin = share.first_chunk; begin < part.space.count; begin += share.chunk_step) {
    for (int word = 0; word < words; ++word) own[word * blockDim.x] = {};
    const int64_t end = smaller(begin + tiling.chunk, part.space.count);
    with_usual_kind(staged, 1, [&](const ArrangedTable<float>& table) {
      sweep<kSweepBatch, S, float>(table, slots, threadIdx.x & (slots - 1), part, steps, share,
                                   begin, end, true, add);
    });
    __syncthreads();
    for (int i = threadIdx.x; i < words * width * Sum::kSlots; i += blockDim.x) {
      const int s = i % Sum::kSlots, column = i / Sum::kSlots % width,
                word = i / Sum::kSlots / width;
      double total = 0;
      // Each word starts at another lane, so that neighbouring threads read different banks.
      for (int lane = word; lane < word + share.lanes; ++lane)
        total += all[word * blockDim.x + (lane & (share.lanes - 1)) * width + column].slot[s];
      const int64_t at = (int64_t(share.first_column + column) * words + word) * Sum::kSlots + s;
      if (total != 0) atomicAdd(sums + at, total);
    }
    __syncthreads();
  }
}

template <class T>
__global__ void column_totals_kernel(const PlanRef<T> slope, const double* sums,
                                     const ColumnCoeffs result) {
  const int pieces = slope.layout.pieces, columns = slope.layout.columns;
  const SumsLayout<T> layout{slope.layout.degree, slope.order - 1};
  const bool is_good = reinterpret_cast<const PlanHeader<T>*>(slope.bytes)->rules.points_are_good;
  for (int i = thread_in_grid(); i < pieces * (layout.degree + 1) * columns;
       i += threads_in_grid()) {
    const int column = i % columns, k = i / columns % (layout.degree + 1);
    const int piece = i / columns / (layout.degree + 1);
    const double total =
        layout.gradient(column * pieces + piece, k, [&](int at) { return sums[at]; });
    result.put(column, piece, k, is_good ? total : kNan<double>);
  }
}

}  // namespace

template <class T>
void launch_sweep(const Launcher& launcher, const SweepTiling& tiling, const PlanRef<T>& plan,
                  const Elements& part, const ColumnSteps& steps, double* sums) {
  if constexpr (sizeof(T) == 4) {
    if (tiling.grid.shared_bytes) {
      return with_stored_type<T>(part.dtype, [&](auto stored) {
        launcher.launch(staged_sweep_kernel<decltype(stored)>, tiling.grid, plan, tiling, part,
                        steps, sums);
      });
    }
  }
  launcher.launch(sweep_kernel<T>, tiling.grid, plan, tiling, part, steps, sums);
}

template <class T>
void launch_column_totals(const Launcher& launcher, const PlanRef<T>& slope, const double* sums,
                          const ColumnCoeffs& result) {
  const PlanLayout& layout = slope.layout;
  const Grid grid =
      scalar_grid(launcher.device(), layout.pieces * (layout.degree + 1) * layout.columns);
  launcher.launch(column_totals_kernel<T>, grid, slope, sums, result);
}

template void launch_sweep(const Launcher&, const SweepTiling&, const PlanRef<float>&,
                           const Elements&, const ColumnSteps&, double*);
template void launch_sweep(const Launcher&, const SweepTiling&, const PlanRef<double>&,
                           const Elements&, const ColumnSteps&, double*);
template void launch_column_totals(const Launcher&, const PlanRef<float>&, const double*,
                                   const ColumnCoeffs&);
template void launch_column_totals(const Launcher&, const PlanRef<double>&, const double*,
                                   const ColumnCoeffs&);

}  // namespace pace::cuda
