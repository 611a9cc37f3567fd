#include "cuda/elementwise/packed.cuh"

namespace pace::cuda {

template void launch_staged(const Launcher&, const Choice&, const PlanRef<double>&, const Elements&,
                            FeedAids);

}  // namespace pace::cuda
