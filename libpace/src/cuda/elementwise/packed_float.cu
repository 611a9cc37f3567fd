#include "cuda/elementwise/packed.cuh"

namespace pace::cuda {

template void launch_staged(const Launcher&, const Choice&, const PlanRef<float>&, const Elements&,
                            FeedAids);

void launch_staged_role(const Launcher& launcher, const Choice& choice, const PlanRef<float>& plan,
                        const Elements& part, FeedAids aids) {
  with_stored_type<float>(part.dtype, [&](auto stored) {
    feed<RoleEngine<decltype(stored)>, true>(launcher, part, {plan, choice.copies_log2},
                                             choice.shared_bytes, aids);
  });
}

void launch_answers(const Launcher& launcher, const Choice& choice, const uint16_t* answers,
                    const Elements& part, FeedAids aids) {
  const AnswerSource source{answers, answer_window(part.dtype, choice.shared_bytes)};
  if (choice.kernel == Kernel::kAnswers) {
    feed<AnswerEngine<false>, true>(launcher, part, source, choice.shared_bytes, aids);
  } else {
    feed<AnswerEngine<true>, true>(launcher, part, source, choice.shared_bytes, aids);
  }
}

}  // namespace pace::cuda
