#include "cuda/packed.cuh"

namespace pace::cuda {

template bool launch_staged<float, float>(const Launcher&, const PlanRef<float>&, const Elements&);
template bool launch_staged<uint16_t, float>(const Launcher&, const PlanRef<float>&,
                                             const Elements&);

void launch_answers(const Launcher& launcher, const uint16_t* answers, const Elements& part) {
  launch_packed<AnswerEngine>(launcher, part, answers, kAnswerBytes);
}

}  // namespace pace::cuda
