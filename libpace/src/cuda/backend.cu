// The CUDA back end: chooses the kernels for a call.
#include "cuda/kernels.cuh"

namespace pace::cuda {
namespace {

// The table's own plan, or a new one at the start of the workspace.
template <class T>
PlanRef<T> plan_for(const Launcher& launcher, const pace_table& table, pace_dtype x_dtype,
                    const pace_context& context) {
  if (table.plan) return PlanRef<T>::of(table, table.plan);
  launch_prepare<T>(launcher, table, x_dtype, static_cast<char*>(context.workspace));
  return PlanRef<T>::of(table, context.workspace);
}

template <class T>
PlanRef<T> own_plan(const pace_table& table) {
  PACE_REQUIRE(table.plan, "on a GPU, a row operation's tables need plans for %s: see pace_prepare",
               name_of(kDtypeOf<T>));
  return PlanRef<T>::of(table, table.plan);
}

// A workspace starts with room for the plan, unless the table has one.
size_t plan_room(const pace_table& table, pace_dtype x_dtype) {
  return table.plan ? 0 : plan_bytes(table, x_dtype);
}

// The ticket counters follow.
size_t evaluation_bytes(const pace_table& table, pace_dtype x_dtype, int64_t count) {
  return plan_room(table, x_dtype) + (table.plan && count < PACE_SMALL_COUNT ? 0 : kCounterBytes);
}

bool reads_raw_table(const pace_table& table, int64_t count, const pace_context& context) {
  return !table.plan && (context.flags & PACE_LINEAR_SCAN || !plan_pays(table, count));
}

template <class T>
void evaluate_part(const Launcher& launcher, const pace_table& table, const Elements& part,
                   const pace_context& context) {
  const int64_t count = part.space.count;
  const size_t room = plan_room(table, part.dtype);
  if (reads_raw_table(table, count, context) || context.workspace_bytes < room) {
    return launch_raw<T>(launcher, table, part, context.flags & PACE_LINEAR_SCAN);
  }
  const bool counts = count >= PACE_SMALL_COUNT && context.workspace_bytes >= room + kCounterBytes;
  const FeedAids aids{counts ? static_cast<char*>(context.workspace) + room : nullptr,
                      table.plan && context.flags & PACE_PLAN_AT_REST};
  const bool aligned = is_aligned(part);
  const bool narrow = format_of<T>(table) != kDtypeOf<T> && table.derivative == 0;
  if (aligned && size_of(part.dtype) == 2 && table.derivative == 0 &&
      answers_pay(launcher.device(), narrow || sizeof(T) == 8, count)) {
    auto* fresh = static_cast<uint16_t*>(context.workspace);
    if (!table.plan) launch_fill_answers<T>(launcher, table, part.dtype, fresh);
    return launch_answers(launcher, table.plan ? own_plan<T>(table).answers() : fresh, part, aids);
  }
  const PlanRef<T> plan = plan_for<T>(launcher, table, part.dtype, context);
  if constexpr (sizeof(T) == 4) {
    if (aligned && table.role == PACE_ROLE_EXP && launch_exp_role(launcher, plan, part, aids))
      return;
  }
  const bool done =
      aligned && !narrow && !table.role && with_stored_type<T>(part.dtype, [&](auto stored) {
        return launch_staged<decltype(stored)>(launcher, plan, part, aids);
      });
  if (!done) launch_planned(launcher, plan, part);
}

// In a gradient's workspace, the sums follow the plan.
struct GradientWorkspace {
  size_t sums_offset, bytes;
  int slots;

  GradientWorkspace(const Device& device, const pace_table& table, pace_dtype x_dtype,
                    int64_t count, const pace_context& context)
      : sums_offset(plan_room(table, x_dtype)) {
    const int most_sums = int(table.pieces) * round_up(table.degree + 1, Word<float>::kSlots);
    slots = sum_slots(device, most_sums, count, context.flags & PACE_DETERMINISTIC);
    bytes = sums_offset + sizeof(double) * slots * most_sums;
  }
};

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

class Cuda final : public GpuBackend {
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

  size_t workspace_bytes(const pace_table& table, pace_operation operation, pace_dtype x_dtype,
                         int64_t count, const pace_context& context) const override {
    if (operation == PACE_GRADIENT_COEFFS) {
      return GradientWorkspace(Launcher(context).device(), table, x_dtype, count, context).bytes;
    }
    return reads_raw_table(table, count, context) ? 0 : evaluation_bytes(table, x_dtype, count);
  }

  void evaluate(const pace_table& table, const Geometry& geometry,
                const pace_context& context) const override {
    const Launcher launcher(context);
    with_arithmetic(table.coeffs_dtype, geometry.dtype(), [&](auto zero) {
      geometry.for_each_part([&](const Elements& part) {
        evaluate_part<decltype(zero)>(launcher, table, part, context);
      });
    });
  }

  void differentiate(const pace_table& slope, const Geometry& geometry,
                     const CoeffArray& grad_coeffs, const pace_context& context) const override {
    const Launcher launcher(context);
    const GradientWorkspace workspace(launcher.device(), slope, geometry.dtype(), geometry.count(),
                                      context);
    PACE_REQUIRE(context.workspace_bytes >= workspace.bytes,
                 "grad_coeffs needs a workspace of %zu bytes; the context has %zu", workspace.bytes,
                 context.workspace_bytes);
    auto* sums =
        reinterpret_cast<double*>(static_cast<char*>(context.workspace) + workspace.sums_offset);
    with_arithmetic(slope.coeffs_dtype, geometry.dtype(), [&](auto zero) {
      launch_gradient(
          launcher, plan_for<decltype(zero)>(launcher, slope, geometry.dtype(), context), geometry,
          grad_coeffs, sums, workspace.slots, context.flags & PACE_DETERMINISTIC);
    });
  }

  void softmax(const pace_table& exp, const pace_table& reciprocal, const Geometry& geometry,
               const Line& line, const pace_context& context) const override {
    const Launcher launcher(context);
    with_arithmetic(softmax_dtype(exp, reciprocal, geometry.dtype()), geometry.dtype(),
                    [&](auto zero) {
                      using T = decltype(zero);
                      const SoftmaxPlans<T> plans{own_plan<T>(exp), own_plan<T>(reciprocal)};
                      geometry.for_each_part([&](const Elements& starts) {
                        if constexpr (sizeof(T) == 4) {
                          if (suits_held_rows(exp) && suits_held_rows(reciprocal) &&
                              launch_held_softmax(launcher, plans, starts, line))
                            return;
                        }
                        launch_streamed(launcher, plans, starts, line);
                      });
                    });
  }

  void normalize(const pace_table& rsqrt, const Norm& norm, const Geometry& geometry,
                 const Line& line, const pace_context& context) const override {
    const Launcher launcher(context);
    with_arithmetic(rsqrt.coeffs_dtype, geometry.dtype(), [&](auto zero) {
      using T = decltype(zero);
      const NormPlan<T> plan{own_plan<T>(rsqrt), norm};
      geometry.for_each_part([&](const Elements& starts) {
        if constexpr (sizeof(T) == 4) {
          if (suits_held_rows(rsqrt) && launch_held_norm(launcher, plan, starts, line)) return;
        }
        launch_streamed(launcher, plan, starts, line);
      });
    });
  }

  void copy(const Geometry& geometry, const pace_context& context) const override {
    const Launcher launcher(context);
    geometry.for_each_part([&](const Elements& part) { launch_copy(launcher, part); });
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

  void evaluate_backward(const pace_table&, const Geometry&, const pace_context&) const override {
    missing();
  }
  void softmax_backward(const pace_table&, const pace_table&, const Geometry&, const Line&,
                        const pace_context&) const override {
    missing();
  }
  void normalize_backward(const pace_table&, const Norm&, const NormGradients&, const Geometry&,
                          const Line&, const pace_context&) const override {
    missing();
  }
  size_t norm_workspace_bytes(pace_dtype, int64_t, int64_t, const pace_context&) const override {
    return 0;
  }
  static void missing() { fail(PACE_ERROR_UNAVAILABLE, "this gradient runs only on the CPU"); }
};

}  // namespace

const GpuBackend& backend() {
  static const Cuda instance{};
  return instance;
}

}  // namespace pace::cuda
