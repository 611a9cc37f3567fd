// Both gradients of table(x) * gate in one pass, with the table and its derivative in shared
// memory.
#include "cuda/elementwise/schedule.cuh"
#include "cuda/kernels.cuh"
#include "cuda/lines.cuh"
#include "cuda/staging.cuh"

namespace pace::cuda {
namespace {

// Each row of the innermost dimension is cut into packs, and a thread takes one at a time.
struct PackedRows {
  Elements elements;
  int64_t packs;
  Divider packs_per_row;
};

__device__ __noinline__ char* start_of_row(const Space& space, const Operand& operand,
                                           int64_t row) {
  return space.address(operand, row * space.width());
}

template <class S>
__global__ void __launch_bounds__(kResidentThreads)
    gate_backward_kernel(const __grid_constant__ PackedRows work,
                         const __grid_constant__ Schedule schedule,
                         const __grid_constant__ Staging<float> of_value,
                         const __grid_constant__ Staging<float> of_slope) {
  constexpr int N = kPackSize<S>;
  const Elements& part = work.elements;
  const int64_t width = part.space.width();
  const pace_dtype dtype = sizeof(S) == 4 ? PACE_FLOAT32 : part.dtype;
  wait_for_previous_kernel();
  of_value.stage(shared_memory());
  of_slope.stage(shared_memory() + of_value.bytes());
  finish_staging();
  const NarrowableTable value{of_value.table(shared_memory()), of_value.plan.format};
  const ArrangedTable<float> slope = of_slope.table(shared_memory() + of_value.bytes());
  PACE_NO_UNROLL
  for (Turns turns(schedule); !turns.is_done(); turns.advance([] {})) {
    const int64_t pack = int64_t(turns.unit) * kWarp + threadIdx.x % kWarp;
    if (pack >= work.packs) continue;
    const int64_t row = part.space.ndim == 1 ? 0 : work.packs_per_row.divide(pack);
    const int64_t column = (pack - row * work.packs_per_row.divisor) * N;
    const auto line_of = [&](const Operand& operand) {
      char* start = part.space.ndim <= 2 ? operand.data + row * operand.strides[1]
                                         : start_of_row(part.space, operand, row);
      return Columns{start, operand.strides[0], dtype};
    };
    const auto is_whole = [&](const Columns& line) {
      return column <= width - N && has_packs<S>(line, 0);
    };
    const auto read = [&](const Operand& operand) {
      const Columns line = line_of(operand);
      return read_pack<S>(line, column, width, is_whole(line));
    };
    const auto write = [&](const Operand& operand, const float (&values)[N]) {
      const Columns line = line_of(operand);
      write_pack<S>(line, column, width, is_whole(line), narrow<S>(values, dtype));
    };
    const Pack x_pack = read(part.x), gate_pack = read(part.gate), grad_pack = read(part.grad);
    float x[N], t[N], y[N], gate[N], grad[N];
    int piece[N];
    widen<S>(x_pack, dtype, x);
    round_each(x, value.format, x);
    locate(value, x, piece, t);
    evaluate_located(slope, x, piece, t, y);
    widen<S>(gate_pack, dtype, gate);
    widen<S>(grad_pack, dtype, grad);
    apply_gate_backward(gate, grad, y);
    write(part.out, y);
    if (!part.grad_gate.data) continue;
    if (value.format != PACE_FLOAT32 && value.order == 0) {
      evaluate_narrow_located(value, x, piece, t, y);
    } else {
      evaluate_located(value, x, piece, t, y);
    }
    widen<S>(grad_pack, dtype, grad);
    with_constant<S>(dtype, [&](auto known) { apply_gate(known.value, value.order, grad, y); });
    write(part.grad_gate, y);
  }
}

}  // namespace

void launch_gate_backward(const Launcher& launcher, const Choice& choice,
                          const PlanRef<float>& plan, const Elements& part) {
  const int64_t packs = ceil_div<int64_t>(part.space.width(), sizeof(Pack) / size_of(part.dtype));
  const PackedRows work{part, part.space.count / part.space.width() * packs, Divider::by(packs)};
  const int units = int(ceil_div<int64_t>(work.packs, kWarp));
  const Tiling tiling = tile_units(launcher.device(), choice.shared_bytes, units,
                                   2 * kWarp * sizeof(Pack), false, INT32_MAX);
  Staging<float> value{plan, choice.copies_log2}, slope = value;
  ++slope.plan.order;
  const auto kernel = with_stored_type<float>(
      part.dtype, [](auto stored) { return &gate_backward_kernel<decltype(stored)>; });
  launcher.launch(kernel, tiling.grid, work, start_schedule(launcher, tiling, units, {}), value,
                  slope);
}

}  // namespace pace::cuda
