// The plain staged kernels, which are instantiated in two files so that they compile side by side.
#pragma once

#include "cuda/elementwise/engines.cuh"
#include "cuda/elementwise/feed.cuh"
#include "cuda/kernels.cuh"

namespace pace::cuda {

template <class T>
void launch_staged(const Launcher& launcher, const Choice& choice, const PlanRef<T>& plan,
                   const Elements& part, FeedAids aids) {
  const Staging<T> staging{plan, choice.copies_log2};
  with_stored_type<T>(part.dtype, [&](auto stored) {
    using S = decltype(stored);
    if constexpr (std::is_same_v<S, T> && sizeof(T) == 4) {
      // This case is so short of registers and instruction slots that a kernel of its own pays.
      if (!part.gate.data) {
        return feed<TableEngine<S, T, Staging<T>, true>, false>(launcher, part, staging,
                                                                choice.shared_bytes, aids);
      }
    }
    feed<TableEngine<S, T>, true>(launcher, part, staging, choice.shared_bytes, aids);
  });
}

}  // namespace pace::cuda
