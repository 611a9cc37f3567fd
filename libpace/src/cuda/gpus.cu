// The GPUs themselves: their names, memory, streams and events.
#include "backend.h"
#include "cuda/choice.h"
#include "cuda/runtime.cuh"

namespace pace::cuda {
namespace {

// While it lives, this thread's CUDA calls cannot spoil a capture that another thread has begun.
class RelaxedCapture {
 public:
  RelaxedCapture() { check(cudaThreadExchangeStreamCaptureMode(&mode_), "relaxing captures"); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Adds 1 to a counter, and has CUDA subtract it once the graph and its executables are gone.
void count_while_alive(cudaGraph_t graph, int32_t* count) {
  const cudaHostFn_t release = [](void* counter) {
    __atomic_fetch_sub(static_cast<int32_t*>(counter), 1, __ATOMIC_RELEASE);
  };
  cudaUserObject_t object;
  check(cudaUserObjectCreate(&object, count, release, 1, cudaUserObjectNoDestructorSync),
        "making an object for the graph");
  __atomic_fetch_add(count, 1, __ATOMIC_RELAXED);
  const cudaError_t result = cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove);
  if (result) cudaUserObjectRelease(object);
  check(result, "attaching an object to the graph");
}

class CudaGpus final : public Gpus {
  // A kernel that touched plain host memory would break the CUDA context for good.
  void require_reachable(std::initializer_list<NamedPointer> data,
                         const pace_context& context) const override {
    const Launcher launcher(context);
    // Memory that a graph allocates is unknown to the driver until the graph runs.
    if (launcher.is_capturing()) return;
    const auto require = [&](NamedPointer named) {
      if (!named.pointer) return;
      cudaPointerAttributes attributes;
      check(cudaPointerGetAttributes(&attributes, named.pointer), "checking a pointer");
      const bool on_host = attributes.type != cudaMemoryTypeDevice;
      PACE_REQUIRE(attributes.devicePointer || (on_host && launcher.device().reads_host_memory),
                   "%s is not in memory that GPU %d can reach", named.name, context.device);
    };
    for (const NamedPointer named : data) require(named);
    require({"the workspace", context.workspace});
  }

  int device_count() const override { return cuda::device_count(); }

  std::string device_name(int device) const override {
    require_device(device);
    cudaDeviceProp properties;
    check(cudaGetDeviceProperties(&properties, device), "describing the GPU");
    return properties.name;
  }

  void upload(void* destination, const void* source, size_t bytes,
              const pace_context& context) const override {
    const Launcher launcher(context);
    if (launcher.is_capturing()) {
      fail(PACE_ERROR_CAPTURE,
           "host memory cannot be uploaded while a CUDA graph is being captured");
    }
    const RelaxedCapture relaxed;
    check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyHostToDevice, launcher.stream()),
          "uploading");
    // Elsewhere the driver has taken a copy of pageable memory by now.
    if (launcher.device().reads_host_memory) synchronize(context, false);
  }

  void synchronize(const pace_context& context, bool whole_device) const override {
    const Launcher launcher(context);
    if (launcher.is_capturing()) {
      fail(PACE_ERROR_CAPTURE,
           "a stream cannot be waited for while a CUDA graph is being captured");
    }
    const RelaxedCapture relaxed;
    check(whole_device ? cudaDeviceSynchronize() : cudaStreamSynchronize(launcher.stream()),
          "waiting for the GPU");
  }

  void wait_for_stream(const pace_context& context, void* stream) const override {
    const Launcher launcher(context);
    pace_context other = context;
    other.stream = stream;
    if (launcher.is_capturing() || is_capturing(other)) {
      fail(PACE_ERROR_CAPTURE, "streams cannot be ordered while a CUDA graph is being captured");
    }
    cudaEvent_t event;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
    cudaError_t result = cudaEventRecord(event, cudaStream_t(stream));
    if (!result) result = cudaStreamWaitEvent(launcher.stream(), event);
    cudaEventDestroy(event);
    check(result, "ordering two streams");
  }

  bool is_capturing(const pace_context& context) const override {
    return Launcher(context).is_capturing();
  }

  void note_use(const pace_context& context, pace_use& use, bool record) const override {
    const Launcher launcher(context);
    cudaStreamCaptureStatus status;
    cudaGraph_t graph;
    check(cudaStreamGetCaptureInfo(launcher.stream(), &status, nullptr, &graph),
          "querying the stream");
    if (status == cudaStreamCaptureStatusActive) count_while_alive(graph, &use.graphs);
    if (status != cudaStreamCaptureStatusNone || !record) return;
    const RelaxedCapture relaxed;
    auto event = cudaEvent_t(use.event);
    if (!event) check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
    use.event = event;
    check(cudaEventRecord(event, launcher.stream()), "recording an event");
  }

  bool is_finished(const pace_context& context, pace_use& use) const override {
    if (const auto event = cudaEvent_t(use.event)) {
      const Launcher launcher(context);
      const RelaxedCapture relaxed;
      const cudaError_t result = cudaEventQuery(event);
      if (result == cudaErrorNotReady) return false;
      check(result, "querying an event");
      use.event = nullptr;
      check(cudaEventDestroy(event), "destroying an event");
    }
    return __atomic_load_n(&use.graphs, __ATOMIC_ACQUIRE) == 0;
  }

  void restrict(const char* kernel, int shared_bytes) const override {
    const Kernel forced = kernel ? kernel_named(kernel) : Kernel::kNone;
    PACE_REQUIRE(!kernel || forced != Kernel::kNone, "there is no kernel named \"%.40s\"", kernel);
    this_thread().forced = forced;
    this_thread().most_shared_bytes = shared_bytes;
  }

  const char* last_kernel() const override { return name_of(this_thread().last); }
};

}  // namespace

const Gpus& gpus() {
  static const CudaGpus instance{};
  return instance;
}

}  // namespace pace::cuda
