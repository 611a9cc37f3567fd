// The CUDA back end: chooses the kernels for a call.
#include "cuda/kernels.cuh"
#include "table.h"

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

template <class T>
void evaluate_part(const Launcher& launcher, const pace_table& table, const Elements& part,
                   const pace_context& context) {
  const int64_t count = part.space.count;
  const bool linear_scan = context.flags & PACE_LINEAR_SCAN;
  if (!table.plan && (linear_scan || !plan_pays(table, count) ||
                      context.workspace_bytes < plan_bytes(table, part.dtype))) {
    return launch_raw<T>(launcher, table, part, linear_scan);
  }
  const bool aligned = is_aligned(part);
  const bool narrow = format_of<T>(table) != kDtypeOf<T> && table.derivative == 0;
  if (aligned && size_of(part.dtype) == 2 && table.derivative == 0 &&
      answers_pay(launcher.device(), narrow || sizeof(T) == 8, count)) {
    if (table.plan)
      return launch_answers(launcher, PlanRef<T>::of(table, table.plan).answers(), part);
    auto* answers = static_cast<uint16_t*>(context.workspace);
    launch_fill_answers<T>(launcher, table, part.dtype, answers);
    return launch_answers(launcher, answers, part);
  }
  const PlanRef<T> plan = plan_for<T>(launcher, table, part.dtype, context);
  const bool done = aligned && !narrow && with_stored_type<T>(part.dtype, [&](auto stored) {
                      return launch_staged<decltype(stored)>(launcher, plan, part);
                    });
  if (!done) launch_planned(launcher, plan, part);
}

// A gradient's workspace: the plan unless the table has one, then the sums.
struct GradientWorkspace {
  size_t sums_offset, bytes;
  int slots;

  GradientWorkspace(const Device& device, const pace_table& table, pace_dtype x_dtype,
                    int64_t count, const pace_context& context)
      : sums_offset(table.plan ? 0 : plan_bytes(table, x_dtype)),
        slots(sum_slots(device, coeff_count(table), count, context.flags & PACE_DETERMINISTIC)) {
    bytes = sums_offset + sizeof(double) * slots * coeff_count(table);
  }
};

class Cuda final : public GpuBackend {
  void inspect(const pace_table& table, const pace_context& context) const override {
    if (table.plan) return inspect({{"the plan", table.plan}}, context);
    inspect({{"coeffs", table.coeffs}, {"points", table.points}, {"origins", table.origins}},
            context);
  }

  // A kernel that touched plain host memory would break the CUDA context for good.
  void inspect(std::initializer_list<NamedPointer> data,
               const pace_context& context) const override {
    if (context.flags & PACE_TRUST_POINTERS) return;
    const Launcher launcher(context);
    // Memory that a graph allocates is unknown to the driver until the graph runs.
    if (launcher.device().reads_host_memory || launcher.is_capturing()) return;
    const auto require_reachable = [&](NamedPointer named) {
      if (!named.pointer) return;
      cudaPointerAttributes attributes;
      check(cudaPointerGetAttributes(&attributes, named.pointer), "checking a pointer");
      PACE_REQUIRE(attributes.devicePointer, "%s is not in memory that GPU %d can reach",
                   named.name, context.device);
    };
    for (const NamedPointer named : data) require_reachable(named);
    require_reachable({"the workspace", context.workspace});
  }

  size_t workspace_bytes(const pace_table& table, pace_operation operation, pace_dtype x_dtype,
                         int64_t count, const pace_context& context) const override {
    if (operation == PACE_GRADIENT_COEFFS) {
      return GradientWorkspace(Launcher(context).device(), table, x_dtype, count, context).bytes;
    }
    const bool prepares =
        !table.plan && !(context.flags & PACE_LINEAR_SCAN) && plan_pays(table, count);
    return prepares ? plan_bytes(table, x_dtype) : 0;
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
                          if (exp.arithmetic == PACE_ARITHMETIC_WIDE &&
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
          if (launch_held_norm(launcher, plan, starts, line)) return;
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
    PACE_REQUIRE(device >= 0 && device < device_count(), "there is no GPU %d: %d found", device,
                 device_count());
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
    check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyHostToDevice, launcher.stream()),
          "uploading");
  }

  void synchronize(const pace_context& context, bool whole_device) const override {
    const Launcher launcher(context);
    if (launcher.is_capturing()) {
      fail(PACE_ERROR_CAPTURE,
           "a stream cannot be waited for while a CUDA graph is being captured");
    }
    check(whole_device ? cudaDeviceSynchronize() : cudaStreamSynchronize(launcher.stream()),
          "waiting for the GPU");
  }

  bool is_capturing(const pace_context& context) const override {
    return Launcher(context).is_capturing();
  }
};

}  // namespace

const GpuBackend& backend() {
  static const Cuda instance;
  return instance;
}

}  // namespace pace::cuda
