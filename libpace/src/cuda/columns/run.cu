// Tables with columns: lays out the workspace, and takes the quickest kernel that suits each part.
#include "column_call.h"
#include "cuda/columns/choice.h"
#include "cuda/columns/shared.cuh"

namespace pace::cuda {
namespace {

template <class T>
void run_part(const Launcher& launcher, const pace_table& table, const PlanRef<T>& plan,
              Elements part, const ColumnSteps& steps, double* sums, bool is_ordered) {
  const auto launch = [&](const ColumnChoice& choice, bool is_total) {
    this_thread().last = choice.kernel;
    if constexpr (sizeof(T) == 4) {
      if (choice.kernel == Kernel::kValuePacks)
        return launch_value_packs(launcher, choice.values, plan, part, steps);
      if (choice.kernel == Kernel::kValues)
        return launch_values(launcher, choice.values, plan, part, steps.count);
      if (choice.kernel == Kernel::kChannels)
        return launch_channels(launcher, choice.channels, plan, part, steps.count);
    }
    if (is_total) return launch_summed_values(launcher, choice.values, plan, part, steps);
    launch_sweep(launcher, choice.sweep, plan, part, steps, sums);
  };
  // The sweep can add up only the columns that one warp holds.
  if (steps.sums_out && part.out.data && (!sums || steps.count > kWarp)) {
    launch(choose_column_total<T>(launcher.device(), table, part, steps), true);
    if (!sums) return;
    part.out.data = nullptr;
  }
  launch(choose_columns<T>(launcher.device(), table, part, steps, sums, is_ordered), false);
}

}  // namespace

void run_columns(const ColumnCall& call, const pace_context& context) {
  const Launcher launcher(context);
  const pace_table& table = call.table;
  const pace_dtype dtype = call.positions.dtype();
  char* const workspace = static_cast<char*>(context.workspace);
  double* sums = nullptr;
  if (call.grad_coeffs.first.data) {
    sums = reinterpret_cast<double*>(workspace + (table.plan ? 0 : plan_bytes(table, dtype)));
    launcher.clear(sums, most_column_sums(table) * sizeof(double));
  }
  with_arithmetic(table.coeffs_dtype, dtype, [&](auto zero) {
    using T = decltype(zero);
    if (!table.plan) launch_prepare<T>(launcher, table, dtype, workspace);
    const auto plan = PlanRef<T>::of(table, table.plan ? table.plan : workspace);
    call.positions.for_each_part([&](const Elements& part) {
      run_part(launcher, table, plan, part, call.steps, sums, context.flags & PACE_DETERMINISTIC);
    });
    if (sums) launch_column_totals(launcher, plan, sums, call.grad_coeffs);
  });
}

}  // namespace pace::cuda
