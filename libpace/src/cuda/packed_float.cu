#include "cuda/packed.cuh"

namespace pace::cuda {

template bool launch_staged<float, float>(const Launcher&, const PlanRef<float>&, const Elements&,
                                          Effort, void*);
template bool launch_staged<uint16_t, float>(const Launcher&, const PlanRef<float>&,
                                             const Elements&, Effort, void*);

void launch_answers(const Launcher& launcher, const uint16_t* answers, const Elements& part,
                    void* counters) {
  feed<AnswerEngine, true>(launcher, part, answers, kAnswerBytes,
                           part.gate.data ? Effort::kLight : Effort::kHeavy, counters);
}

}  // namespace pace::cuda
