#include "cuda/elementwise/packed.cuh"

namespace pace::cuda {

template bool launch_staged<float, double>(const Launcher&, const PlanRef<double>&, const Elements&,
                                           FeedAids);
template bool launch_staged<double, double>(const Launcher&, const PlanRef<double>&,
                                            const Elements&, FeedAids);

}  // namespace pace::cuda
