// Evaluation and gradients: hands the caller's elements to the kernels as runs of whole batches.
#include "cpu/cpu.h"
#include "cpu/staging.h"
#include "cpu/threads.h"

namespace pace::cpu {
namespace {

// Calls process(run, grad_gate) for elements [begin, end), with the run's place for that second
// result. An operand goes through a buffer unless it can be used in place.
template <class Process>
void for_each_run(const Elements& part, int64_t begin, int64_t end, Process process) {
  const int size = size_of(part.dtype);
  const auto is_direct = [](const Operand& operand) { return operand.dense || !operand.data; };
  // A backward run is read twice, so it should stay in the cache.
  const bool in_one_run =
      is_direct(part.x) && is_direct(part.gate) && is_direct(part.out) && !part.grad.data;
  alignas(64) char staged[4][kStagedCount * sizeof(double)];
  while (begin < end) {
    const int64_t most = in_one_run ? end - begin : smaller<int64_t>(end - begin, kStagedCount);
    const int64_t count = most < kBatch ? most : most / kBatch * kBatch;
    const auto place = [&](const Operand& operand, char* stage) -> char* {
      if (!operand.data) return nullptr;
      return operand.dense && count >= kBatch ? operand.data + begin * size : stage;
    };
    const auto input = [&](const Operand& operand, char* stage) {
      const char* address = place(operand, stage);
      if (address == stage && count < kBatch) memset(stage, 0, kBatch * size);
      if (address == stage) gather(part, operand, begin, int(count), stage);
      return address;
    };
    const Run run{part.dtype,
                  count,
                  input(part.x, staged[0]),
                  input(part.gate, staged[1]),
                  place(part.out, staged[0]),
                  input(part.grad, staged[2])};
    char* const grad_gate = place(part.grad_gate, staged[3]);
    process(run, grad_gate);
    if (run.out == staged[0]) scatter(part, part.out, begin, int(count), run.out);
    if (grad_gate == staged[3]) scatter(part, part.grad_gate, begin, int(count), grad_gate);
    begin += count;
  }
}

// The same for all of a call's elements, on as many threads as pay for this table.
template <class T, class Process>
void for_each_run(const Geometry& geometry, const CpuTable<T>& table, Process process) {
  const bool quick = table.columns || table.answers;
  geometry.for_each_part([&](const Elements& part) {
    const int64_t count = part.space.count;
    share_out(thread_count(quick ? count / 2 : count), count, kGrain,
              [&](int, int64_t begin, int64_t end) { for_each_run(part, begin, end, process); });
  });
}

template <class T>
void evaluate_in(const pace_table& table, const Geometry& geometry) {
  ReadyTable<T> ready(table, geometry.dtype(), geometry.count());
  ready.use_answers(table, geometry.dtype(), geometry.count());
  const Kernels<T>& chosen = kernels<T>();
  for_each_run(geometry, ready.table(), [&](const Run& run, char*) {
    is_row_role(table.role) ? chosen.evaluate_in_role(ready.table(), table.role, run)
                            : chosen.evaluate(ready.table(), run);
  });
}

template <class T>
void evaluate_backward_in(pace_table table, const Geometry& geometry) {
  ReadyTable<T> value(table, geometry.dtype(), geometry.count());
  value.use_answers(table, geometry.dtype(), geometry.count());
  ++table.derivative;
  const ReadyTable<T> slope(table, geometry.dtype(), geometry.count());
  const auto evaluate = kernels<T>().evaluate;
  for_each_run(geometry, slope.table(), [&](const Run& run, char* grad_gate) {
    if (grad_gate) evaluate(value.table(), {run.dtype, run.count, run.x, run.grad, grad_gate});
    evaluate(slope.table(), run);
  });
}

// The elements are summed in float64, in shares that depend on the call alone, so the bits do not
// depend on the threads.
template <class T>
void differentiate_in(const pace_table& slope, const Geometry& geometry, const CoeffArray& result) {
  const int64_t count = geometry.count();
  const ReadyTable<T> ready(slope, geometry.dtype(), count);
  const auto differentiate = kernels<T>().differentiate;
  const auto layout = SumsLayout<T>::under(ready.table());
  const int64_t per_piece = layout.sums_per_piece();
  const int64_t per_copy = (ready.table().leaves + 1) * per_piece;
  int copies = 8;
  while (copies > 1 && copies * per_copy > smaller<int64_t>(count / 8, 4096)) copies /= 2;
  const int64_t per_share = round_up<int64_t>(copies * per_copy, 16);
  const int64_t most_shares = clamp<int64_t>(PACE_MAX_COEFFS / per_share, 1, 256);
  const int64_t shares = clamp<int64_t>(count / larger(kGrain, 32 * per_share), 1, most_shares);
  const Buffer<double> buffer(shares * per_share);
  double* const sums = buffer.data() + copies * per_piece;  // the kernel uses a piece before it

  geometry.for_each_part([&](const Elements& part) {
    const int64_t total = part.space.count;
    const int64_t length = round_up<int64_t>(ceil_div(total, shares), kBatch);
    share_out(thread_count(total), total, length, [&](int, int64_t begin, int64_t end) {
      for (; begin < end; begin += length) {
        const Sums share{sums + begin / length * per_share, copies};
        for_each_run(part, begin, smaller(begin + length, end),
                     [&](const Run& run, char*) { differentiate(ready.table(), run, share); });
      }
    });
  });

  for (int64_t share = 1; share < shares; ++share) {
    PACE_EACH(i, per_share) buffer.data()[i] += buffer.data()[share * per_share + i];
  }
  for (int piece = 0; piece < slope.pieces; ++piece) {
    const double* own = sums + ready.number_of(piece) * copies * per_piece;
    const auto total = [&](int i) {
      double sum = 0;
      PACE_EACH(copy, copies) sum += own[copy * per_piece + i];
      return sum;
    };
    for (int k = 0; k <= slope.degree; ++k) result.put(piece, k, layout.gradient(0, k, total));
  }
}

}  // namespace

void evaluate(const pace_table& table, const Geometry& geometry, bool linear_scan) {
  const bool plan_pays = geometry.count() >= 128 + coeff_count(table) / 8;
  if (!table.plan && (linear_scan || !plan_pays)) {
    return evaluate_unprepared(table, geometry, linear_scan);
  }
  with_arithmetic(table.coeffs_dtype, geometry.dtype(),
                  [&](auto zero) { evaluate_in<decltype(zero)>(table, geometry); });
}

void evaluate_backward(const pace_table& table, const Geometry& geometry) {
  with_arithmetic(table.coeffs_dtype, geometry.dtype(),
                  [&](auto zero) { evaluate_backward_in<decltype(zero)>(table, geometry); });
}

void differentiate(const pace_table& slope, const Geometry& geometry,
                   const CoeffArray& grad_coeffs) {
  with_arithmetic(slope.coeffs_dtype, geometry.dtype(), [&](auto zero) {
    differentiate_in<decltype(zero)>(slope, geometry, grad_coeffs);
  });
}

}  // namespace pace::cpu
