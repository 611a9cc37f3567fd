// The CUDA runtime as the rest of the back end sees it.
#pragma once

#include <cuda_runtime.h>

#include "cuda/tuning.h"
#include "failure.h"

namespace pace::cuda {

void check(cudaError_t result, const char* doing);
int device_count();
void require_device(int ordinal);

// What pace_restrict_gpus has asked of this thread's calls, and what pace_last_kernel reports.
struct ThreadState {
  Kernel forced = Kernel::kNone, last = Kernel::kNone;
  int most_shared_bytes = 0;
};
ThreadState& this_thread();

// The things that a caller may offer to make the packed kernels quicker.
struct FeedAids {
  void* counters;  // kCounterBytes of workspace, or null
  bool plan_at_rest;
};

// Makes a call's device current for as long as it lives, and launches on the call's stream.
class Launcher {
 public:
  explicit Launcher(const pace_context& context);
  Launcher(const Launcher&) = delete;
  ~Launcher();

  const Device& device() const { return device_; }
  // Only this one knows about clusters, as finding out loads the GPU's code.
  Device device_with_clusters() const;
  cudaStream_t stream() const { return stream_; }
  bool is_capturing() const;
  void clear(void* memory, size_t bytes) const;

  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), Grid grid,
              const std::remove_const_t<Parameters>&... arguments) const {
    const void* pointers[] = {&arguments...};
    launch(reinterpret_cast<const void*>(kernel), grid, const_cast<void**>(pointers));
  }

 private:
  void launch(const void* kernel, Grid grid, void** arguments) const;

  int ordinal_;
  Device device_;
  cudaStream_t stream_;
  bool switched_ = false;
  void* previous_context_ = nullptr;
};

}  // namespace pace::cuda
