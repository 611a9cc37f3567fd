// Pairs an engine with the kernel that suits the operands. Instantiated over several files so
// that they compile side by side.
#pragma once

#include "cuda/contiguous.cuh"
#include "cuda/engines.cuh"
#include "cuda/kernels.cuh"
#include "cuda/strided.cuh"

namespace pace::cuda {

template <class Engine>
void launch_packed(const Launcher& launcher, const Elements& part,
                   const typename Engine::Source& source, int shared_bytes) {
  if (part.x.dense && part.out.dense && !part.gate.data) {
    launch_contiguous<Engine>(launcher, part, source, shared_bytes);
  } else {
    launch_strided<Engine>(launcher, part, source, shared_bytes);
  }
}

template <class S, class T>
bool launch_staged(const Launcher& launcher, const PlanRef<T>& plan, const Elements& part) {
  const auto staging = Staging<T>::of(launcher.device(), plan, 0, part.space.count * sizeof(S));
  if (staging.bytes() > launcher.device().shared_bytes_per_block) return false;
  launch_packed<TableEngine<S, T>>(launcher, part, staging, staging.bytes());
  return true;
}

}  // namespace pace::cuda
