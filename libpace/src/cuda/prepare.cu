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

// Some of the grid's blocks. Only for steps whose results this kernel does not read.
struct BlocksTeam {
  int first_block, blocks;

  template <class Step>
  PACE_HD void each(int count, Step step) const {
#ifdef __CUDA_ARCH__
    PACE_NO_UNROLL
    for (int i = (blockIdx.x - first_block) * blockDim.x + threadIdx.x; i < count;
         i += blocks * blockDim.x)
      step(i);
#endif
  }
};

// Its time is all latency, so the three jobs run side by side: `indexing` blocks, then `converting`
// ones, then one that checks the points. No block waits for another.
template <class T>
__global__ void prepare_kernel(const __grid_constant__ pace_table table, const pace_dtype x_dtype,
                               char* const plan, const int indexing, const int converting) {
  __shared__ MapContest<T> contest;
  wait_for_previous_kernel();
  const PlanLayout layout = plan_layout<T>(table);
  auto* header = reinterpret_cast<PlanHeader<T>*>(plan);
  if (blockIdx.x == indexing + converting)
    return check_and_make_rules(table, x_dtype, header->rules);
  if (blockIdx.x >= indexing)
    return convert_table<T>(table, layout, plan, BlocksTeam{indexing, converting});

  // The searches below would otherwise miss the cache one point at a time.
  for (int i = threadIdx.x * 8; i <= smaller(layout.pieces, 4096); i += blockDim.x * 8) {
    prefetch_line<Cache::kL1>(static_cast<const char*>(table.points) + i * table.point_stride);
  }
  // Every block arrives at the same map by itself.
  const BucketMap<T> map = choose_map(table, layout.buckets, BlockTeam{}, contest);
  if (thread_in_grid() == 0) header->map = map;
  const auto thresholds_before = [&](int bucket) {
    return count_leading(layout.pieces - 1,
                         [&](int i) { return map.bucket(threshold_at<T>(table, i)) < bucket; });
  };
  auto* entries = reinterpret_cast<BucketEntry*>(header + 1);
  BlocksTeam{0, indexing}.each(layout.buckets, [&](int bucket) {
    entries[bucket] = entry_for(layout, thresholds_before(bucket), thresholds_before(bucket + 1));
  });
}

}  // namespace

template <class T>
void launch_prepare(const Launcher& launcher, const pace_table& table, pace_dtype x_dtype,
                    char* plan) {
  const PlanLayout layout = plan_layout<T>(table);
  const Grid indexing = scalar_grid(launcher.device(), layout.buckets);
  const int converting =
      scalar_grid(launcher.device(),
                  larger(layout.thresholds, layout.rows() * Word<T>::count_for(layout.degree)))
          .blocks;
  const Grid grid{indexing.blocks + converting + 1, indexing.threads, 0, true};
  launcher.launch(prepare_kernel<T>, grid, table, x_dtype, plan, indexing.blocks, converting);
}

template void launch_prepare<float>(const Launcher&, const pace_table&, pace_dtype, char*);
template void launch_prepare<double>(const Launcher&, const pace_table&, pace_dtype, char*);

}  // namespace pace::cuda
