// Both gradients in one pass. Coefficient sums gather in `slots` float64 arrays in the workspace,
// which a last kernel adds up in a fixed order.
#include "cuda/kernels.cuh"
#include "cuda/staging.cuh"
#include "cuda/strided.cuh"

namespace pace::cuda {
namespace {

struct Sums {
  double* data;
  int slots, coeffs;

  PACE_DEVICE double* slot(int64_t index) const { return data + index % slots * coeffs; }
};

// Sums in shared memory as [coefficient][copy], the lane choosing the copy.
template <class S, class T>
struct GradientEngine {
  using Stored = S;
  struct Source {
    Staging<T> staging;
    Sums sums;
    int copies_log2;
    bool wants_x;
  };
  static constexpr int kPacks = 1;

  const Source& source;
  ArrangedTable<T> slope;
  T* own;  // this lane's copy of the sums
  pace_dtype dtype;

  template <class Loop>
  PACE_DEVICE static void run(const Source& source, pace_dtype dtype, Loop loop) {
    const int copies = 1 << source.copies_log2, coeffs = source.sums.coeffs;
    T* partial = reinterpret_cast<T*>(shared_memory() + source.staging.bytes());
    for (int i = threadIdx.x; i < coeffs * copies; i += blockDim.x) partial[i] = 0;
    loop(GradientEngine{source, staged_table(source.staging),
                        kept(partial + (threadIdx.x & (copies - 1))), dtype});
    __syncthreads();
    double* slot = source.sums.slot(blockIdx.x);
    for (int i = threadIdx.x; i < coeffs; i += blockDim.x) {
      T total = 0;
      for (int copy = 0; copy < copies; ++copy)
        total += partial[i * copies + ((copy + i) & (copies - 1))];
      if (total != 0) atomicAdd(slot + i, double(total));
    }
  }

  PACE_DEVICE void operator()(Pack (&packs)[1], bool, const Pack (&grad_out)[1],
                              const int (&counts)[1]) const {
    constexpr int N = kPackSize<S>;
    T x[N], g[N], grad_x[N] = {};
    widen<S>(packs, dtype, x);
    widen<S>(grad_out, dtype, g);
    const int count = counts[0], row = (slope.degree + 1) << source.copies_log2;
    differentiate(slope, source.wants_x, x, g, grad_x,
                  [&](int k, const int (&piece)[N], const T(&term)[N]) {
                    // Neighbours in one piece are added up first, which spares smooth input the
                    // contention.
                    T run = 0;
                    PACE_EACH(e, N) {
                      run += term[e];
                      if (e + 1 == count || (e + 1 < count && piece[e] != piece[(e + 1) % N])) {
                        atomicAdd(own + (k << source.copies_log2) + piece[e] * row, run);
                        run = 0;
                      }
                    }
                  });
    narrow<S>(grad_x, dtype, packs);
  }
};

template <class S, class T>
bool launch_staged_gradient(const Launcher& launcher, const PlanRef<T>& slope, const Elements& part,
                            Sums sums) {
  const Device& device = launcher.device();
  const int64_t data_bytes = part.space.count * sizeof(S);
  const int table_bytes = Staging<T>{slope, 0}.bytes(), copy_bytes = sums.coeffs * sizeof(T);
  const int copies_log2 = sum_copies_log2(device, table_bytes, copy_bytes, data_bytes);
  if (table_bytes + (copy_bytes << copies_log2) > device.shared_bytes_per_block) return false;
  const auto staging = Staging<T>::of(device, slope, copy_bytes << copies_log2, data_bytes);
  launch_strided<GradientEngine<S, T>>(launcher, part,
                                       {staging, sums, copies_log2, part.out.data != nullptr},
                                       staging.bytes() + (copy_bytes << copies_log2),
                                       int64_t{kMostTermsPerPartialSum} << copies_log2);
  return true;
}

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
                  [&](int k, const int (&piece)[1], const T(&term)[1]) {
                    const PeerSum peer_sum(live ? piece[0] : -1);
                    const double total = peer_sum(term[0]);
                    if (live && peer_sum.is_first)
                      atomicAdd(slot + piece[0] * (slope.degree + 1) + k, total);
                  });
    __syncwarp();
    if (live && part.out.data) store(space.address(part.out, i), part.dtype, grad_x[0]);
  }
}

// A warp for each coefficient.
__global__ void total_kernel(const Sums sums, const CoeffArray result) {
  const int lane = threadIdx.x % kWarp;
  for (int64_t i = thread_in_grid() / kWarp; i < sums.coeffs; i += threads_in_grid() / kWarp) {
    double total = 0;
    for (int slot = lane; slot < sums.slots; slot += kWarp) total += sums.slot(slot)[i];
    for (int reach = kWarp / 2; reach > 0; reach /= 2)
      total += __shfl_xor_sync(kAllLanes, total, reach);
    if (lane == 0) store(result.address(int(i)), result.dtype, total);
  }
}

}  // namespace

template <class T>
void launch_gradient(const Launcher& launcher, const PlanRef<T>& slope, const Geometry& geometry,
                     const CoeffArray& result, double* data, int slots, bool deterministic) {
  const Sums sums{data, slots, slope.layout.pieces * result.columns};
  check(cudaMemsetAsync(data, 0, sizeof(double) * slots * sums.coeffs, launcher.stream()),
        "clearing the sums");
  geometry.for_each_part([&](const Elements& part) {
    const bool done =
        !deterministic && is_aligned(part) && with_stored_type<T>(part.dtype, [&](auto stored) {
          return launch_staged_gradient<decltype(stored)>(launcher, slope, part, sums);
        });
    if (done) return;
    const Grid grid =
        deterministic ? Grid{slots, kWarp} : scalar_grid(launcher.device(), part.space.count);
    launcher.launch(planned_gradient_kernel<T>, grid, slope, part, sums);
  });
  launcher.launch(total_kernel, scalar_grid(launcher.device(), int64_t(sums.coeffs) * kWarp), sums,
                  result);
}

template void launch_gradient(const Launcher&, const PlanRef<float>&, const Geometry&,
                              const CoeffArray&, double*, int, bool);
template void launch_gradient(const Launcher&, const PlanRef<double>&, const Geometry&,
                              const CoeffArray&, double*, int, bool);

}  // namespace pace::cuda
