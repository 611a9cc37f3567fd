// One element a thread, with the table left in global memory.
#include "cuda/kernels.cuh"
#include "cuda/unprepared.cuh"

namespace pace::cuda {
namespace {

// Roles, fixed point and the gate's gradient get kernels of their own, so that they cost the rest
// no registers.
template <class Table>
bool is_special(const Table& table, const Elements& part) {
  return is_row_role(table.role) || table.arithmetic == PACE_ARITHMETIC_FIXED || part.grad.data;
}

// With no x, each element's index gives the bits of its x.
template <class T, bool kSpecial, class Table>
PACE_DEVICE void evaluate_elements(Table table, pace_role role, const Elements& part) {
  if (!kSpecial) __builtin_assume(!is_fixed_point(table));
  const Space& space = part.space;
  for (int64_t i = thread_in_grid(); i < space.count; i += threads_in_grid()) {
    const T x = part.x.data ? load<T>(space.address(part.x, i), part.dtype)
                            : T(from_16_bits(uint16_t(i), part.dtype));
    T y[1] = {kSpecial ? evaluate_in_role(table, role, x) : evaluate_one(table, x)};
    if (part.gate.data) {
      const T gate[1] = {load<T>(space.address(part.gate, i), part.dtype)};
      if (kSpecial && part.grad.data) {
        apply_gate_backward(gate, {load<T>(space.address(part.grad, i), part.dtype)}, y);
      } else {
        apply_gate(part.dtype, table.order, gate, y);
      }
    }
    store(space.address(part.out, i), part.dtype, y[0]);
  }
}

template <class T, bool kSpecial>
__global__ void raw_kernel(const __grid_constant__ pace_table table,
                           const __grid_constant__ Elements part, const bool linear_scan) {
  __shared__ Rules<T> rules;
  check_and_make_rules(table, part.dtype, rules);
  evaluate_elements<T, kSpecial>(RawTable<T>(table, rules, linear_scan), table.role, part);
}

template <class T, bool kSpecial>
__global__ void planned_kernel(const PlanRef<T> plan, const __grid_constant__ Elements part) {
  evaluate_elements<T, kSpecial>(PlannedTable<T>(plan), plan.role, part);
}

__global__ void copy_kernel(const __grid_constant__ Elements part) {
  for (int64_t i = thread_in_grid(); i < part.space.count; i += threads_in_grid()) {
    copy_element(part, i);
  }
}

}  // namespace

template <class T>
void launch_raw(const Launcher& launcher, const pace_table& table, const Elements& part,
                bool linear_scan) {
  const auto kernel = is_special(table, part) ? raw_kernel<T, true> : raw_kernel<T, false>;
  launcher.launch(kernel, scalar_grid(launcher.device(), part.space.count), table, part,
                  linear_scan);
}

template <class T>
void launch_planned(const Launcher& launcher, const PlanRef<T>& plan, const Elements& part) {
  const auto kernel = is_special(plan, part) ? planned_kernel<T, true> : planned_kernel<T, false>;
  launcher.launch(kernel, scalar_grid(launcher.device(), part.space.count), plan, part);
}

template <class T>
void launch_fill_answers(const Launcher& launcher, const pace_table& table, pace_dtype dtype,
                         uint16_t* answers) {
  Elements part{};
  part.space = {kAnswerCount, 1, {}};
  part.dtype = dtype;
  part.out = {reinterpret_cast<char*>(answers), {sizeof(uint16_t)}, true};
  launch_raw<T>(launcher, table, part, false);
}

void launch_copy(const Launcher& launcher, const Elements& part) {
  launcher.launch(copy_kernel, scalar_grid(launcher.device(), part.space.count), part);
}

template void launch_raw<float>(const Launcher&, const pace_table&, const Elements&, bool);
template void launch_raw<double>(const Launcher&, const pace_table&, const Elements&, bool);
template void launch_planned(const Launcher&, const PlanRef<float>&, const Elements&);
template void launch_planned(const Launcher&, const PlanRef<double>&, const Elements&);
template void launch_fill_answers<float>(const Launcher&, const pace_table&, pace_dtype, uint16_t*);
template void launch_fill_answers<double>(const Launcher&, const pace_table&, pace_dtype,
                                          uint16_t*);

}  // namespace pace::cuda
