// The CUDA back end: lays out a call's workspace, and launches the kernels that choice.h picks.
#include "cuda/kernels.cuh"

namespace pace::cuda {
namespace {

// Notes the choice for pace_last_kernel.
Choice noted(const Choice& choice) {
  this_thread().last = choice.kernel;
  return choice;
}

// The table's own plan, or a new one at the start of the workspace.
template <class T>
PlanRef<T> plan_for(const Launcher& launcher, const pace_table& table, pace_dtype x_dtype,
                    const pace_context& context) {
  if (table.plan) return PlanRef<T>::of(table, table.plan);
  launch_prepare<T>(launcher, table, x_dtype, static_cast<char*>(context.workspace));
  return PlanRef<T>::of(table, context.workspace);
}

// A workspace starts with room for the plan, unless the table has one.
size_t plan_room(const pace_table& table, pace_dtype x_dtype) {
  return table.plan ? 0 : plan_bytes(table, x_dtype);
}

// The ticket counters follow.
size_t evaluation_bytes(const pace_table& table, pace_dtype x_dtype, int64_t count) {
  return plan_room(table, x_dtype) + (table.plan && count < PACE_SMALL_COUNT ? 0 : kCounterBytes);
}

template <class T>
void evaluate_part(const Launcher& launcher, const pace_table& table, const Elements& part,
                   const pace_context& context) {
  const size_t room = plan_room(table, part.dtype);
  const Choice choice = noted(choose_evaluation(launcher.device(), table, part, context.flags,
                                                context.workspace_bytes >= room));
  const bool counts =
      part.space.count >= PACE_SMALL_COUNT && context.workspace_bytes >= room + kCounterBytes;
  const FeedAids aids{counts ? static_cast<char*>(context.workspace) + room : nullptr,
                      table.plan && context.flags & PACE_PLAN_AT_REST};
  if (choice.kernel == Kernel::kRaw)
    return launch_raw<T>(launcher, table, part, context.flags & PACE_LINEAR_SCAN);
  if (choice.kernel == Kernel::kAnswers || choice.kernel == Kernel::kAnswerWindow) {
    auto* fresh = static_cast<uint16_t*>(context.workspace);
    if (!table.plan) launch_fill_answers<T>(launcher, table, part.dtype, fresh);
    const uint16_t* answers = table.plan ? PlanRef<T>::of(table, table.plan).answers() : fresh;
    return launch_answers(launcher, choice, answers, part, aids);
  }
  const PlanRef<T> plan = plan_for<T>(launcher, table, part.dtype, context);
  if (choice.kernel == Kernel::kPlanned) return launch_planned(launcher, plan, part);
  if (choice.kernel == Kernel::kStaged) return launch_staged(launcher, choice, plan, part, aids);
  if constexpr (sizeof(T) == 4) {
    const auto launch =
        choice.kernel == Kernel::kStagedRole ? launch_staged_role : launch_high_degree;
    launch(launcher, choice, plan, part, aids);
  }
}

template <class T>
void evaluate_part_backward(const Launcher& launcher, pace_table table, const Elements& part,
                            const pace_context& context) {
  const Choice choice =
      noted(choose_gate_backward(launcher.device(), table, part, context.flags,
                                 context.workspace_bytes >= plan_room(table, part.dtype)));
  if (choice.kernel == Kernel::kStagedGate) {
    return launch_gate_backward(launcher, choice, table,
                                plan_for<float>(launcher, table, part.dtype, context), part);
  }
  if (part.grad_gate.data) {
    evaluate_part<T>(launcher, table,
                     {part.space, part.dtype, part.x, part.grad, part.grad_gate, {}, {}}, context);
  }
  ++table.derivative;
  evaluate_part<T>(launcher, table, part, context);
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

void require_workspace(const char* result, size_t bytes, const pace_context& context) {
  PACE_REQUIRE(context.workspace_bytes >= bytes,
               "%s needs a workspace of %zu bytes; the context has %zu", result, bytes,
               context.workspace_bytes);
}

class Cuda final : public Backend {
  size_t workspace_bytes(const pace_table& table, pace_operation operation, pace_dtype x_dtype,
                         int64_t count, const pace_context& context) const override {
    if (operation == PACE_GRADIENT_COEFFS) {
      return GradientWorkspace(Launcher(context).device(), table, x_dtype, count, context).bytes;
    }
    const bool raw = prefers_raw_table(this_thread().forced, table, count, context.flags);
    return raw ? 0 : evaluation_bytes(table, x_dtype, count);
  }

  size_t norm_workspace_bytes(pace_dtype arithmetic, int64_t rows, int64_t width,
                              const pace_context& context) const override {
    const int size = size_of(arithmetic);
    return most_sum_sets(Launcher(context).device(), rows, width, size) *
           most_sum_set_bytes(width, size);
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

  void evaluate_backward(const pace_table& table, const Geometry& geometry,
                         const pace_context& context) const override {
    const Launcher launcher(context);
    with_arithmetic(table.coeffs_dtype, geometry.dtype(), [&](auto zero) {
      geometry.for_each_part([&](const Elements& part) {
        evaluate_part_backward<decltype(zero)>(launcher, table, part, context);
      });
    });
  }

  void differentiate(const pace_table& slope, const Geometry& geometry,
                     const CoeffArray& grad_coeffs, const pace_context& context) const override {
    const Launcher launcher(context);
    const GradientWorkspace workspace(launcher.device(), slope, geometry.dtype(), geometry.count(),
                                      context);
    require_workspace("grad_coeffs", workspace.bytes, context);
    with_arithmetic(slope.coeffs_dtype, geometry.dtype(), [&](auto zero) {
      using T = decltype(zero);
      const PlanRef<T> plan = plan_for<T>(launcher, slope, geometry.dtype(), context);
      const Sums sums{
          reinterpret_cast<double*>(static_cast<char*>(context.workspace) + workspace.sums_offset),
          workspace.slots,
          int(slope.pieces) * SumsLayout<T>{slope.degree, slope.derivative - 1}.sums_per_piece()};
      launcher.clear(sums.data, sizeof(double) * sums.slots * sums.size);
      geometry.for_each_part([&](const Elements& part) {
        const Choice choice =
            noted(choose_coefficient_sums(launcher.device(), slope, part, context.flags));
        launch_coefficient_sums(launcher, choice, plan, part, sums,
                                context.flags & PACE_DETERMINISTIC);
      });
      launch_coefficient_totals(launcher, plan, sums, grad_coeffs);
    });
  }

  void softmax(const pace_table& exp, const pace_table& reciprocal, const Geometry& geometry,
               const Line& line, const pace_context& context) const override {
    const Launcher launcher(context);
    with_arithmetic(softmax_dtype(exp, reciprocal, geometry.dtype()), PACE_FLOAT32, [&](auto zero) {
      using T = decltype(zero);
      const SoftmaxPlans<T> plans{PlanRef<T>::of(exp, exp.plan),
                                  PlanRef<T>::of(reciprocal, reciprocal.plan),
                                  ExpGrid::of<T>(exp).map()};
      geometry.for_each_part([&](const Elements& starts) {
        const Choice choice =
            noted(choose_softmax(launcher.device_with_clusters(), exp, reciprocal, starts, line));
        if constexpr (sizeof(T) == 4) {
          if (choice.kernel == Kernel::kHeld || choice.kernel == Kernel::kHeldGrid)
            return launch_held_softmax(launcher, choice, plans, starts, line);
        }
        launch_streamed_softmax(launcher, choice, plans, starts, line);
      });
    });
  }

  void softmax_backward(const pace_table& exp, const pace_table& reciprocal,
                        const Geometry& geometry, const Line& line,
                        const pace_context& context) const override {
    softmax(exp, reciprocal, geometry, line, context);  // the rows' `grad` tells the two apart
  }

  void normalize(const pace_table& rsqrt, const Norm& norm, const Geometry& geometry,
                 const Line& line, const pace_context& context) const override {
    const Launcher launcher(context);
    with_arithmetic(rsqrt.coeffs_dtype, geometry.dtype(), [&](auto zero) {
      using T = decltype(zero);
      const NormPlan<T> plan{PlanRef<T>::of(rsqrt, rsqrt.plan), norm};
      geometry.for_each_part([&](const Elements& starts) {
        const Choice choice =
            noted(choose_norm(launcher.device_with_clusters(), rsqrt, norm, starts, line));
        if constexpr (sizeof(T) == 4) {
          if (choice.kernel == Kernel::kHeld)
            return launch_held_norm(launcher, choice, plan, starts, line);
        }
        launch_streamed_norm(launcher, plan, starts, line);
      });
    });
  }

  void normalize_backward(const pace_table& rsqrt, const Norm& norm, const NormGradients& results,
                          const Geometry& geometry, const Line& line,
                          const pace_context& context) const override {
    const Launcher launcher(context);
    with_arithmetic(rsqrt.coeffs_dtype, geometry.dtype(), [&](auto zero) {
      using T = decltype(zero);
      if (results.any()) {
        require_workspace("grad_weight or grad_bias",
                          norm_workspace_bytes(kDtypeOf<T>, geometry.count(), line.width, context),
                          context);
      }
      const NormPlan<T> plan{PlanRef<T>::of(rsqrt, rsqrt.plan), norm};
      const int pack_size = row_pack_size(geometry.dtype(), sizeof(T));
      ColumnSums<T> sums{
          static_cast<T*>(context.workspace), most_packs(line.width, pack_size), pack_size,
          results.weight.data != nullptr,     results.bias.data != nullptr,      false};
      int sets = 0;
      geometry.for_each_part([&](const Elements& starts) {
        const Choice choice =
            noted(choose_norm(launcher.device(), rsqrt, norm, starts, line, sums.arrays()));
        if constexpr (sizeof(T) == 4) {
          if (choice.kernel == Kernel::kHeld)
            sets = launch_held_norm_backward(launcher, choice, plan, sums, starts, line);
        }
        if (choice.kernel == Kernel::kStreamed)
          sets = launch_streamed_norm_backward(launcher, plan, sums, starts, line);
        sums.continued = true;
      });
      if (results.any())
        launch_column_totals(launcher, sums, sets, geometry.dtype(), line.width, results);
    });
  }

  void copy(const Geometry& geometry, const pace_context& context) const override {
    const Launcher launcher(context);
    geometry.for_each_part([&](const Elements& part) { launch_copy(launcher, part); });
  }
};

}  // namespace

const Backend& backend() {
  static const Cuda instance{};
  return instance;
}

}  // namespace pace::cuda
