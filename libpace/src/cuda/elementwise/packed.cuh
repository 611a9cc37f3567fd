// Instantiated over several files so that they compile side by side.
#pragma once

#include "cuda/elementwise/engines.cuh"
#include "cuda/elementwise/feed.cuh"
#include "cuda/kernels.cuh"

namespace pace::cuda {

template <class S, class T>
bool launch_staged(const Launcher& launcher, const PlanRef<T>& plan, const Elements& part,
                   FeedAids aids) {
  const auto staging = Staging<T>::of(launcher.device(), plan, 0, part.space.count * sizeof(S));
  if (staging.bytes() > launcher.device().shared_bytes_per_block) return false;
  if constexpr (std::is_same_v<S, T> && sizeof(T) == 4) {
    // The one case so short of registers and instruction slots that it pays to specialise.
    if (!part.gate.data) {
      if (part.space.count >= PACE_SMALL_COUNT && launch_high_degree(launcher, plan, part, aids))
        return true;
      feed<TableEngine<S, T, Staging<T>, true>, false>(launcher, part, staging, staging.bytes(),
                                                       aids);
      return true;
    }
  }
  feed<TableEngine<S, T>, true>(launcher, part, staging, staging.bytes(), aids);
  return true;
}

}  // namespace pace::cuda
