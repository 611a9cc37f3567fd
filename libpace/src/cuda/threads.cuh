// A kernel's threads.
#pragma once

#include <cstdint>

#define PACE_DEVICE __device__ __forceinline__

namespace pace::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = ~0u;

PACE_DEVICE int64_t thread_in_grid() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }
PACE_DEVICE int64_t threads_in_grid() { return int64_t(gridDim.x) * blockDim.x; }

PACE_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Lets the compiler use global rather than generic accesses.
template <class Element>
PACE_DEVICE Element* global(char* address) {
  __builtin_assume(__isGlobal(address));
  return reinterpret_cast<Element*>(address);
}

}  // namespace pace::cuda
