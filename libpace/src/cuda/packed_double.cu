#include "cuda/packed.cuh"

namespace pace::cuda {

template bool launch_staged<float, double>(const Launcher&, const PlanRef<double>&,
                                           const Elements&);
template bool launch_staged<double, double>(const Launcher&, const PlanRef<double>&,
                                            const Elements&);

}  // namespace pace::cuda
