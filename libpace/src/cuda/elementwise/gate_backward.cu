// Both gradients of table(x) * gate in one pass, with the table and its derivative in shared
// memory.
#include "cuda/elementwise/schedule.cuh"
#include "cuda/kernels.cuh"
#include "cuda/staging.cuh"

namespace pace::cuda {
namespace {

// The arrays have one or two dimensions. Each row is cut into packs, and a thread takes one at a
// time.
struct PackedRows {
  Elements elements;
  uint32_t packs;
  Divider packs_per_row;
  bool contiguous;  // every array's rows are contiguous, and start on a 16-byte boundary
};

// Replaces x and the gate by their gradients.
template <class S, class Table>
PACE_DEVICE void differentiate_pack(const Table& value, const ArrangedTable<float>& slope,
                                    pace_dtype dtype, Pack& x_pack, Pack& gate_pack,
                                    const Pack& grad_pack) {
  float x[kPackSize<S>], t[kPackSize<S>], y[kPackSize<S>], gate[kPackSize<S>], grad[kPackSize<S>];
  int piece[kPackSize<S>];
  widen<S>(x_pack, dtype, x);
  round_each(x, format_in<float>(value), x);
  locate(value, x, piece, t);
  evaluate_located(slope, x, piece, t, y);
  with_constant<S>(dtype, [&](auto known) {
    widen<S>(gate_pack, known.value, gate);
    widen<S>(grad_pack, known.value, grad);
    apply_gate_backward(gate, grad, y);
    x_pack = narrow<S>(y, known.value);
  });
  evaluate_rounded(value, x, piece, t, y);
  with_constant<S>(dtype, [&](auto known) {
    widen<S>(grad_pack, known.value, grad);
    apply_gate(known.value, value.order, grad, y);
    gate_pack = narrow<S>(y, known.value);
  });
}

// With kPlain the table is not the hardware's, and has no rules around its polynomials.
template <class S, bool kPlain>
__global__ void __launch_bounds__(kResidentThreads)
    gate_backward_kernel(const __grid_constant__ PackedRows work,
                         const __grid_constant__ Schedule schedule,
                         const __grid_constant__ Staging<float> of_value,
                         const __grid_constant__ Staging<float> of_slope) {
  const Elements& part = work.elements;
  wait_for_previous_kernel();
  of_value.stage(shared_memory());
  of_slope.stage(shared_memory() + of_value.bytes());
  finish_staging();
  ArrangedTable<float> value = of_value.table(shared_memory());
  if (kPlain) value.switches = {Mode::kExtend, value.switches.has_origins, PACE_ARITHMETIC_WIDE};
  ArrangedTable<float> slope = value;
  slope.order = value.order + 1;
  slope.words += of_value.bytes();
  PACE_NO_UNROLL
  for (ChunkQueue queue(schedule); !queue.is_done(); queue.advance([] {})) {
    const uint32_t pack = queue.chunk * kWarp + threadIdx.x % kWarp;
    if (pack >= work.packs) continue;
    const uint32_t row = part.space.ndim == 1 ? 0 : work.packs_per_row.divide(pack);
    const int64_t column =
        int64_t(pack - row * uint32_t(work.packs_per_row.divisor)) * kPackSize<S>;
    const uint32_t live = (1u << smaller<int64_t>(part.space.width() - column, kPackSize<S>)) - 1;
    const auto first = [&](const Operand& operand, int64_t step) {
      return global<S>(operand.data + row * operand.strides[1]) + column * step;
    };
    const auto step_of = [](const Operand& operand) { return operand.strides[0] / int(sizeof(S)); };
    const bool whole = work.contiguous && live == kWholePack<S>;
    Pack x, gate, grad;
    if (whole) {
      x = load_pack(first(part.x, 1));
      gate = load_pack(first(part.gate, 1));
      grad = load_pack(first(part.grad, 1));
    } else {
      const auto read = [&](const Operand& from) {
        return gather(first(from, step_of(from)), step_of(from), live);
      };
      x = read(part.x), gate = read(part.gate), grad = read(part.grad);
    }
    if constexpr (kPlain) {
      differentiate_pack<S>(value, slope, part.dtype, x, gate, grad);
    } else {
      differentiate_pack<S>(NarrowableTable{value, of_value.plan.format}, slope, part.dtype, x,
                            gate, grad);
    }
    const auto write = [&](const Operand& to, const Pack& result) {
      whole ? store_pack(first(to, 1), result)
            : scatter(first(to, step_of(to)), step_of(to), live, result);
    };
    write(part.out, x);
    if (part.grad_gate.data) write(part.grad_gate, gate);
  }
}

}  // namespace

void launch_gate_backward(const Launcher& launcher, const Choice& choice, const pace_table& table,
                          const PlanRef<float>& plan, const Elements& part) {
  const int size = size_of(part.dtype);
  const int64_t packs = ceil_div<int64_t>(part.space.width(), kPackBytes / size);
  PackedRows work{part, uint32_t(part.space.count / part.space.width() * packs), Divider::by(packs),
                  true};
  for (const Operand* operand : {&part.x, &part.gate, &part.out, &part.grad, &part.grad_gate}) {
    if (!operand->data) continue;
    work.contiguous &= operand->strides[0] == size &&
                       (uintptr_t(operand->data) | operand->strides[1]) % kPackBytes == 0;
  }
  const int chunks = ceil_div<uint32_t>(work.packs, kWarp);
  const Tiling tiling = tile_chunks(launcher.device(), choice.shared_bytes, chunks,
                                    2 * kWarp * kPackBytes, false, INT32_MAX);
  Staging<float> value{plan, choice.copies_log2}, slope = value;
  ++slope.plan.order;
  // Only a plan of the caller's is known to have good points.
  const bool plain =
      table.plan && mode_of(table) == Mode::kExtend && table.arithmetic == PACE_ARITHMETIC_WIDE;
  const auto kernel = with_stored_type<float>(part.dtype, [&](auto stored) {
    return plain ? &gate_backward_kernel<decltype(stored), true>
                 : &gate_backward_kernel<decltype(stored), false>;
  });
  launcher.launch(kernel, tiling.grid, work, start_schedule(launcher, tiling, chunks, {}), value,
                  slope);
}

}  // namespace pace::cuda
