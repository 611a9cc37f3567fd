#include "cuda/elementwise/packed.cuh"

namespace pace::cuda {

template bool launch_staged<float, float>(const Launcher&, const PlanRef<float>&, const Elements&,
                                          FeedAids);
template bool launch_staged<uint16_t, float>(const Launcher&, const PlanRef<float>&,
                                             const Elements&, FeedAids);

bool launch_exp_role(const Launcher& launcher, const PlanRef<float>& plan, const Elements& part,
                     FeedAids aids) {
  const auto staging = Staging<float>::of(launcher.device(), plan, 0, part.space.count * 4);
  if (staging.bytes() > launcher.device().shared_bytes_per_block) return false;
  feed<ExpRoleEngine, true>(launcher, part, staging, staging.bytes(), aids);
  return true;
}

void launch_answers(const Launcher& launcher, const uint16_t* answers, const Elements& part,
                    FeedAids aids) {
  feed<AnswerEngine, true>(launcher, part, answers, kAnswerBytes, aids);
}

}  // namespace pace::cuda
