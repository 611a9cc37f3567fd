// Small helpers for device code: thread indices, sums over lanes, prefetches and address spaces.
#pragma once

#include "cuda/tuning.h"

#define PACE_DEVICE __device__ __forceinline__

namespace pace::cuda {

constexpr unsigned kAllLanes = ~0u;

PACE_DEVICE int64_t thread_in_grid() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }
PACE_DEVICE int64_t threads_in_grid() { return int64_t(gridDim.x) * blockDim.x; }

// The total over each run of `lanes` lanes, which is a power of two.
template <class T>
PACE_DEVICE T sum_over_lanes(T value, int lanes) {
  for (int reach = 1; reach < lanes; reach *= 2) value += __shfl_xor_sync(kAllLanes, value, reach);
  return value;
}

// Comes before any access to memory that the previous kernel may use, in a kernel whose Grid starts
// early. From Hopper on, such a kernel is set up while the one before it is still running.
PACE_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

enum class Cache { kL1, kL2 };

template <Cache kCache>
PACE_DEVICE void prefetch_line(const void* address) {
  if (kCache == Cache::kL1) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
  } else {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
  }
}

// Lets the compiler use global rather than generic accesses.
template <class Element>
PACE_DEVICE Element* global(char* address) {
  __builtin_assume(__isGlobal(address));
  return reinterpret_cast<Element*>(address);
}

// Brings the whole packs within a range into L2, on GPUs that take that as one request.
PACE_DEVICE void prefetch_range(const void* start, int bytes) {
#if __CUDA_ARCH__ >= 900
  const int head = -uintptr_t(start) % 16;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(uintptr_t(start) + head),
               "r"((bytes - head) & ~15));
#endif
}

// Hides where a global address came from, so that the compiler keeps it in a register.
template <class Element>
PACE_DEVICE Element* kept_global(Element* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

}  // namespace pace::cuda
