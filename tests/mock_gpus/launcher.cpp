// Runs libpace's launcher on the mock runtime. Built as libcuda.so.1, it is the driver too.
#include <cassert>

#include "cuda/runtime.cuh"

extern "C" int cuCtxGetCurrent(void** context) {
  *context = mock::current;
  return 0;
}

extern "C" int cuCtxSetCurrent(void* context) {
  mock::current = static_cast<mock::Gpu*>(context);
  return 0;
}

static void kernel(int) {}

static pace_status launch_on(int device) try {
  pace_context context{};
  context.device = device;
  pace::cuda::Launcher(context).launch(kernel, {1, 32, 60 << 10, true}, 0);
  return PACE_OK;
} catch (const pace::Failure& failure) {
  return failure.status;
}

extern "C" int run() {
  using mock::current, mock::gpus;
  // A thread with no context is left with none, and the other GPU is not touched.
  assert(launch_on(1) == PACE_OK && gpus[1].launches == 1);
  assert(!current && !gpus[0].has_context);

  cudaSetDevice(0);
  assert(launch_on(1) == PACE_OK && gpus[1].launches == 2 && current == &gpus[0]);
  assert(launch_on(0) == PACE_OK && gpus[0].launches == 1 && current == &gpus[0]);

  // Each GPU is launched on within its own means.
  for (const mock::Gpu& gpu : gpus) assert(gpu.allowed_shared_bytes == gpu.shared_bytes);
  assert(gpus[0].early_launches == 0 && gpus[1].early_launches == 2);

  assert(launch_on(2) == PACE_ERROR_UNAVAILABLE && launch_on(-1) == PACE_ERROR_ARGUMENT);
  mock::next_launch = cudaErrorMemoryAllocation;
  assert(launch_on(1) == PACE_ERROR_MEMORY && current == &gpus[0]);
  mock::next_launch = cudaErrorNoKernelImageForDevice;
  assert(launch_on(1) == PACE_ERROR_UNAVAILABLE && current == &gpus[0]);
  mock::next_launch = cudaSuccess;
  assert(launch_on(1) == PACE_OK && gpus[1].launches == 3);
  return 0;
}
