#include "cuda/packed.cuh"

namespace pace::cuda {

template bool launch_staged<float, float>(const Launcher&, const PlanRef<float>&, const Elements&,
                                          FeedAids);
template bool launch_staged<uint16_t, float>(const Launcher&, const PlanRef<float>&,
                                             const Elements&, FeedAids);

void launch_answers(const Launcher& launcher, const uint16_t* answers, const Elements& part,
                    FeedAids aids) {
  feed<AnswerEngine, true>(launcher, part, answers, kAnswerBytes, aids);
}

}  // namespace pace::cuda
