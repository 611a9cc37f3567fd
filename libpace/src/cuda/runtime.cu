#include "cuda/runtime.cuh"

#include <dlfcn.h>

#include <atomic>
#include <vector>

namespace pace::cuda {
namespace {

// The runtime cannot put back "no context": cudaSetDevice would create one, on a GPU that the
// caller may never use. The driver can, and is loaded by the time that this is needed.
struct DriverContexts {
  int (*get)(void**);
  int (*set)(void*);
};

const DriverContexts& driver_contexts() {
  static const DriverContexts contexts = [] {
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
    void* get = driver ? dlsym(driver, "cuCtxGetCurrent") : nullptr;
    void* set = driver ? dlsym(driver, "cuCtxSetCurrent") : nullptr;
    if (!get || !set) fail(PACE_ERROR_UNAVAILABLE, "no NVIDIA driver (libcuda.so.1) was found");
    return DriverContexts{reinterpret_cast<int (*)(void**)>(get),
                          reinterpret_cast<int (*)(void*)>(set)};
  }();
  return contexts;
}

Device describe(int ordinal) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value;
    check(cudaDeviceGetAttribute(&value, which, ordinal), "describing the GPU");
    return value;
  };
  return {attribute(cudaDevAttrMultiProcessorCount),
          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          attribute(cudaDevAttrPageableMemoryAccess) != 0};
}

const std::vector<Device>& devices() {
  static const std::vector<Device> all = [] {
    int count = 0;
    if (const cudaError_t result = cudaGetDeviceCount(&count)) {
      fail(PACE_ERROR_UNAVAILABLE,
           "no usable GPU: this needs an NVIDIA GPU with a driver for CUDA %d or later (%s)",
           CUDART_VERSION / 1000, cudaGetErrorString(result));
    }
    std::vector<Device> found;
    for (int ordinal = 0; ordinal < count; ++ordinal) found.push_back(describe(ordinal));
    return found;
  }();
  return all;
}

__global__ void empty_kernel() {}

// Whether the code that this GPU runs was compiled for Hopper or later. PTX for an older
// architecture was not, whatever the GPU. The GPU must be current.
bool runs_hopper_code(int ordinal) {
  static std::vector<std::atomic<int>> architectures(devices().size());
  if (architectures[ordinal] == 0) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, empty_kernel), "loading the GPU code");
    architectures[ordinal] = attributes.ptxVersion;
  }
  return architectures[ordinal] >= 90;
}

}  // namespace

void check(cudaError_t result, const char* doing) {
  if (result == cudaSuccess) return;
  cudaGetLastError();
  if (result == cudaErrorNoKernelImageForDevice) {
    fail(PACE_ERROR_UNAVAILABLE,
         "this libpace has no code for this GPU, only for %s: build it again with the GPU's "
         "architecture in the gpu_architectures option",
         PACE_CUDA_ARCHITECTURES);
  }
  fail(result == cudaErrorMemoryAllocation ? PACE_ERROR_MEMORY : PACE_ERROR_CUDA,
       "CUDA failed while %s: %s", doing, cudaGetErrorString(result));
}

ThreadState& this_thread() {
  static thread_local ThreadState state;
  return state;
}

int device_count() { return int(devices().size()); }

void require_device(int ordinal) {
  PACE_REQUIRE(ordinal >= 0, "the device is %d; expected 0 or more", ordinal);
  if (ordinal >= device_count())
    fail(PACE_ERROR_UNAVAILABLE, "there is no GPU %d: %d found", ordinal, device_count());
}

Launcher::Launcher(const pace_context& context)
    : ordinal_(context.device), stream_(cudaStream_t(context.stream)) {
  require_device(context.device);
  device_ = devices()[context.device];
  const ThreadState& state = this_thread();
  device_.forced = state.forced;
  if (state.most_shared_bytes) device_ = device_.with_shared_bytes(state.most_shared_bytes);
  driver_contexts().get(&previous_context_);
  int current = -1;
  if (previous_context_) check(cudaGetDevice(&current), "reading the current device");
  if (current == context.device) return;
  check(cudaSetDevice(context.device), "selecting the GPU");
  switched_ = true;
}

Launcher::~Launcher() {
  if (switched_) driver_contexts().set(previous_context_);
}

Device Launcher::device_with_clusters() const {
  Device device = device_;
  device.has_clusters = CUDART_VERSION >= 12010 && runs_hopper_code(ordinal_);
  return device;
}

bool Launcher::is_capturing() const {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream_, &status), "querying the stream");
  return status != cudaStreamCaptureStatusNone;
}

void Launcher::clear(void* memory, size_t bytes) const {
  check(cudaMemsetAsync(memory, 0, bytes, stream_), "clearing the workspace");
}

void Launcher::launch(const void* kernel, Grid grid, void** arguments) const {
  constexpr int kSharedBytesWithoutAsking = 48 << 10;
  if (grid.shared_bytes > kSharedBytesWithoutAsking) {
    // Always the maximum, so that threads cannot lower it for each other.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               devices()[ordinal_].shared_bytes_per_block),
          "reserving shared memory");
  }
  cudaLaunchAttribute attribute{};
  if (grid.cluster > 1) {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {unsigned(grid.cluster), 1, 1};
  } else {
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  const bool has_attribute = grid.cluster > 1 || (grid.starts_early && runs_hopper_code(ordinal_));
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, size_t(grid.shared_bytes),
                                  stream_,     &attribute,   has_attribute};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace pace::cuda
