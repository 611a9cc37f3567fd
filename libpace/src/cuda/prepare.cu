// Prepares a plan on the device, without the host ever reading the table.
#include "core/prepare.h"
#include "cuda/kernels.cuh"
#include "cuda/unprepared.cuh"

namespace pace::cuda {
namespace {

struct BlockTeam {
  template <class Step>
  PACE_HD void each(int count, Step step) const {
#ifdef __CUDA_ARCH__
    for (int i = threadIdx.x; i < count; i += blockDim.x) step(i);
    __syncthreads();
#endif
  }
};

// Only for steps whose results this kernel does not read.
struct GridTeam {
  template <class Step>
  PACE_HD void each(int count, Step step) const {
#ifdef __CUDA_ARCH__
    PACE_NO_UNROLL
    for (int64_t i = thread_in_grid(); i < count; i += threads_in_grid()) step(int(i));
#endif
  }
};

// Every block arrives at the same map by itself, so blocks never wait for each other.
template <class T>
__global__ void prepare_kernel(const __grid_constant__ pace_table table, const pace_dtype x_dtype,
                               char* const plan) {
  __shared__ MapContest<T> contest;
  wait_for_previous_kernel();
  // The searches below would otherwise miss the cache one point at a time.
  for (int i = threadIdx.x * 8; i <= smaller<int>(table.pieces, 4096); i += blockDim.x * 8) {
    prefetch_line<Cache::kL1>(static_cast<const char*>(table.points) + i * table.point_stride);
  }
  const PlanLayout layout = plan_layout<T>(table);
  auto* header = reinterpret_cast<PlanHeader<T>*>(plan);
  const BucketMap<T> map = choose_map(table, layout.buckets, BlockTeam{}, contest);
  if (blockIdx.x == gridDim.x - 1) {
    check_and_make_rules(table, x_dtype, header->rules);
    if (threadIdx.x == 0) header->map = map;
  }
  convert_table<T>(table, layout, plan, GridTeam{});

  const auto thresholds_before = [&](int bucket) {
    return count_leading(layout.pieces - 1,
                         [&](int i) { return map.bucket(threshold_at<T>(table, i)) < bucket; });
  };
  auto* entries = reinterpret_cast<BucketEntry*>(header + 1);
  GridTeam{}.each(layout.buckets, [&](int bucket) {
    entries[bucket] = entry_for(layout, thresholds_before(bucket), thresholds_before(bucket + 1));
  });
}

}  // namespace

template <class T>
void launch_prepare(const Launcher& launcher, const pace_table& table, pace_dtype x_dtype,
                    char* plan) {
  const PlanLayout layout = plan_layout<T>(table);
  const int words = layout.pieces * Word<T>::count_for(layout.degree);
  Grid grid = scalar_grid(launcher.device(), larger(layout.buckets, words));
  grid.starts_early = true;
  ++grid.blocks;  // to check the points meanwhile
  launcher.launch(prepare_kernel<T>, grid, table, x_dtype, plan);
}

template void launch_prepare<float>(const Launcher&, const pace_table&, pace_dtype, char*);
template void launch_prepare<double>(const Launcher&, const pace_table&, pace_dtype, char*);

}  // namespace pace::cuda
