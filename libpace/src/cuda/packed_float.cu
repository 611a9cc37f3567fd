#include "cuda/packed.cuh"

namespace pace::cuda {

template bool launch_staged<float, float>(const Launcher&, const PlanRef<float>&, const Elements&,
                                          void*);
template bool launch_staged<uint16_t, float>(const Launcher&, const PlanRef<float>&,
                                             const Elements&, void*);

void launch_answers(const Launcher& launcher, const uint16_t* answers, const Elements& part,
                    void* counters) {
  feed<AnswerEngine, true>(launcher, part, answers, kAnswerBytes, counters);
}

}  // namespace pace::cuda
