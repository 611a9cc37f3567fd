// Both gradients in one pass. Coefficient sums gather in `slots` float64 arrays in the workspace,
// which a last kernel adds up in a fixed order.
#include "cuda/elementwise/feed.cuh"
#include "cuda/kernels.cuh"
#include "cuda/staging.cuh"

namespace pace::cuda {
namespace {

// Adds a word to one in shared memory, on those lanes of the warp that are `adding`. That memory
// has no floating-point atomics, and one wide compare-and-swap is far cheaper than one for each
// slot.
template <class T>
PACE_DEVICE void add_atomically(bool adding, Word<T>* target, const Word<T>& term) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12030
  struct Halves {
    uint64_t low, high;
  };
  Word<T> seen = *target;
  do {
    Word<T> sum;
    PACE_EACH(s, Word<T>::kSlots) sum.slot[s] = seen.slot[s] + term.slot[s];
    const auto expected = bit_cast<Halves>(seen), wanted = bit_cast<Halves>(sum);
    Halves found = expected;
    if (adding) {
      asm volatile(
          "{ .reg .b128 expected, wanted, found;"
          "mov.b128 expected, {%2, %3}; mov.b128 wanted, {%4, %5};"
          "atom.shared.cta.cas.b128 found, [%6], expected, wanted;"
          "mov.b128 {%0, %1}, found; }"
          : "=l"(found.low), "=l"(found.high)
          : "l"(expected.low), "l"(expected.high), "l"(wanted.low), "l"(wanted.high),
            "r"(uint32_t(__cvta_generic_to_shared(target)))
          : "memory");
    }
    adding = (found.low != expected.low) | (found.high != expected.high);
    seen = bit_cast<Word<T>>(found);
  } while (__any_sync(kAllLanes, adding));
#else
  if (adding) PACE_EACH(s, Word<T>::kSlots) atomicAdd(&target->slot[s], term.slot[s]);
  __syncwarp();
#endif
}

// Sums in shared memory as [word][copy], the thread choosing the copy.
template <class S, class T>
struct GradientEngine {
  using Stored = S;
  struct Source {
    Staging<T> staging;
    Sums sums;
    int copies_log2;
    bool wants_x;
  };
  static constexpr int kPacks = 1, kSlots = Word<T>::kSlots;
  static constexpr int N = kPackSize<S>;  // as a local, it crashes nvcc 12.0

  const Source& source;
  ArrangedTable<T> slope;
  Word<T>* own;  // this thread's copy of the sums
  pace_dtype dtype;

  template <class Loop>
  PACE_DEVICE static void run(const Source& source, pace_dtype dtype, Loop loop) {
    const int copies = 1 << source.copies_log2, size = source.sums.size;
    auto* partial = reinterpret_cast<Word<T>*>(shared_memory() + source.staging.bytes());
    for (int i = threadIdx.x; i < size / kSlots * copies; i += blockDim.x) partial[i] = {};
    loop(GradientEngine{source, staged_table(source.staging),
                        kept(partial + (threadIdx.x & (copies - 1))), dtype});
    __syncthreads();
    double* slot = source.sums.slot(blockIdx.x);
    // Up to a warp's lanes share the copies of each sum.
    const int lanes = clamp(copies / 8, 1, kWarp), lane = threadIdx.x % lanes;
    for (int i = threadIdx.x / lanes; i < round_up(size, kWarp); i += blockDim.x / lanes) {
      const int word = i / kSlots;
      T total = 0;
      for (int copy = lane; copy < copies && i < size; copy += lanes) {
        total += partial[word * copies + ((copy + word * lanes) & (copies - 1))].slot[i % kSlots];
      }
      total = sum_over_lanes(total, lanes);
      if (lane == 0 && total != 0) atomicAdd(slot + i, double(total));
    }
  }

  template <class Chunk>
  PACE_DEVICE void operator()(Pack (&packs)[1], bool, const Pack (&grad_out)[1],
                              const Chunk& chunk) const {
    T x[N], g[N], grad_x[N] = {};
    widen<S>(packs, dtype, x);
    widen<S>(grad_out, dtype, g);
    const uint32_t live = chunk.live();
    const int row = SumsLayout<T>::under(slope).words_per_piece() << source.copies_log2;
    differentiate(slope, source.wants_x, x, g, grad_x,
                  [&](int index, const int (&piece)[N], const Slots<T, N>& terms) {
                    Word<T>* const column = own + (index << source.copies_log2);
                    // Smooth input would make all warps contend for one piece's copies. So a warp
                    // whose elements share a piece adds them up first, and then to a single copy.
                    const int first_piece = __shfl_sync(kAllLanes, piece[0], 0);
                    bool one_piece = (~live & ((1 << N) - 1)) == 0;
                    PACE_EACH(e, N) one_piece &= piece[e] == first_piece;
                    const bool at_once = __all_sync(kAllLanes, one_piece);
                    PACE_EACH(e, N) {
                      Word<T> word;
                      PACE_EACH(s, kSlots) word.slot[s] = terms[s][e];
                      bool adding = live >> e & 1;
                      if (e == 0 && at_once) {
                        PACE_EACH(s, kSlots) {
                          PACE_EACH(other, N - 1) word.slot[s] += terms[s][other + 1];
                          word.slot[s] = sum_over_lanes(word.slot[s], kWarp);
                        }
                        adding = threadIdx.x % kWarp == threadIdx.x / kWarp;
                      }
                      add_atomically(adding, column + piece[e] * row, word);
                      if (at_once) break;
                    }
                  });
    narrow<S>(grad_x, dtype, packs);
  }
};

// Adds up the lanes of a warp that hold the same piece, in an order that depends on the pieces
// alone.
class PeerSum {
 public:
  PACE_DEVICE explicit PeerSum(int piece) {
    const unsigned peers = __match_any_sync(kAllLanes, piece);
    const int lane = threadIdx.x % kWarp;
    is_first = __ffs(peers) - 1 == lane;
    int next = __ffs(peers & (~1u << lane)) - 1;
    PACE_EACH(level, kLevels) {
      next_[level] = next;
      const int beyond = __shfl_sync(kAllLanes, next, next);
      next = next < 0 ? next : beyond;
    }
  }

  // The total is the first peer's.
  PACE_DEVICE double operator()(double value) const {
    PACE_EACH(level, kLevels) {
      if (!__any_sync(kAllLanes, next_[level] >= 0)) break;
      const double other = __shfl_sync(kAllLanes, value, next_[level]);
      if (next_[level] >= 0) value += other;
    }
    return value;
  }

  bool is_first;

 private:
  static constexpr int kLevels = 5;
  int next_[kLevels];  // the peer 1, 2, 4, ... places on, or -1
};

// Any table, dtype and alignment. With a slot for each warp, every sum has one fixed order.
template <class T>
__global__ void planned_gradient_kernel(const PlanRef<T> plan,
                                        const __grid_constant__ Elements part, const Sums sums) {
  const PlannedTable<T> slope(plan);
  const Space& space = part.space;
  const int lane = threadIdx.x % kWarp;
  double* slot = sums.slot(thread_in_grid() / kWarp);
  for (int64_t i = thread_in_grid(); i - lane < space.count; i += threads_in_grid()) {
    const bool live = i < space.count;
    const T x[1] = {live ? load<T>(space.address(part.x, i), part.dtype) : T(0)};
    const T g[1] = {live ? load<T>(space.address(part.gate, i), part.dtype) : T(0)};
    T grad_x[1];
    differentiate(slope, part.out.data != nullptr, x, g, grad_x,
                  [&](int index, const int (&piece)[1], const Slots<T, 1>& terms) {
                    const PeerSum peer_sum(live ? piece[0] : -1);
                    double* word = slot + piece[0] * SumsLayout<T>::under(slope).sums_per_piece() +
                                   index * Word<T>::kSlots;
                    PACE_EACH(s, Word<T>::kSlots) {
                      const double total = peer_sum(terms[s][0]);
                      if (live && peer_sum.is_first) atomicAdd(word + s, total);
                    }
                  });
    __syncwarp();
    if (live && part.out.data) store(space.address(part.out, i), part.dtype, grad_x[0]);
  }
}

// A warp for each coefficient.
template <class T>
__global__ void total_kernel(const Sums sums, const SumsLayout<T> layout, const int coeffs,
                             const Rules<T>* rules, const CoeffArray result) {
  const int lane = threadIdx.x % kWarp;
  const auto total_of = [&](int i) {
    double total = 0;
    for (int slot = lane; slot < sums.slots; slot += kWarp)
      total += sums.data[int64_t(slot) * sums.size + i];
    return sum_over_lanes(total, kWarp);
  };
  for (int i = thread_in_grid() / kWarp; i < coeffs; i += threads_in_grid() / kWarp) {
    const int piece = i / (layout.degree + 1), k = i % (layout.degree + 1);
    const double gradient = layout.gradient(piece, k, total_of);
    if (lane == 0) result.put(piece, k, rules->points_are_good ? gradient : kNan<double>);
  }
}

}  // namespace

template <class T>
void launch_coefficient_sums(const Launcher& launcher, const Choice& choice,
                             const PlanRef<T>& slope, const Elements& part, Sums sums,
                             bool deterministic) {
  if (choice.kernel == Kernel::kPlannedSums) {
    const Grid grid =
        deterministic ? Grid{sums.slots, kWarp} : scalar_grid(launcher.device(), part.space.count);
    return launcher.launch(planned_gradient_kernel<T>, grid, slope, part, sums);
  }
  with_stored_type<T>(part.dtype, [&](auto stored) {
    feed<GradientEngine<decltype(stored), T>, true>(
        launcher, part,
        {{slope, choice.copies_log2}, sums, choice.sum_copies_log2, part.out.data != nullptr},
        choice.shared_bytes, {}, kMostTermsPerPartialSum << choice.sum_copies_log2);
  });
}

template <class T>
void launch_coefficient_totals(const Launcher& launcher, const PlanRef<T>& slope, Sums sums,
                               const CoeffArray& result) {
  const SumsLayout<T> layout{slope.layout.degree, slope.order - 1};
  const int coeffs = slope.layout.pieces * (layout.degree + 1);
  launcher.launch(total_kernel<T>, scalar_grid(launcher.device(), int64_t(coeffs) * kWarp), sums,
                  layout, coeffs, &reinterpret_cast<const PlanHeader<T>*>(slope.bytes)->rules,
                  result);
}

template void launch_coefficient_sums(const Launcher&, const Choice&, const PlanRef<float>&,
                                      const Elements&, Sums, bool);
template void launch_coefficient_sums(const Launcher&, const Choice&, const PlanRef<double>&,
                                      const Elements&, Sums, bool);
template void launch_coefficient_totals(const Launcher&, const PlanRef<float>&, Sums,
                                        const CoeffArray&);
template void launch_coefficient_totals(const Launcher&, const PlanRef<double>&, Sums,
                                        const CoeffArray&);

}  // namespace pace::cuda
