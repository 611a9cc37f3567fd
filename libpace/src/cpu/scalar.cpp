// The core on one element at a time.
#include "cpu/cpu.h"
#include "cpu/threads.h"

namespace pace::cpu {
namespace {

template <class T>
void evaluate_element(const RawTable<T>& table, const Elements& part, int64_t index) {
  const T x = load<T>(part.space.address(part.x, index), part.dtype);
  T y[1] = {evaluate_in_role(table, table.table->role, x)};
  if (part.gate.data) {
    const T gate[1] = {load<T>(part.space.address(part.gate, index), part.dtype)};
    apply_gate(part.dtype, table.order, gate, y);
  }
  store(part.space.address(part.out, index), part.dtype, y[0]);
}

}  // namespace

void evaluate_unprepared(const pace_table& table, const Geometry& geometry, bool linear_scan) {
  with_arithmetic(table.coeffs_dtype, geometry.dtype(), [&](auto zero) {
    using T = decltype(zero);
    const Rules<T> rules = make_rules<T>(table, geometry.dtype(), true);
    const RawTable<T> raw(table, rules, linear_scan);
    geometry.for_each_part([&](const Elements& part) {
      const int64_t count = part.space.count;
      share_out(thread_count(count), count, kGrain, [&](int, int64_t begin, int64_t end) {
        for (int64_t index = begin; index < end; ++index) evaluate_element(raw, part, index);
      });
    });
  });
}

double evaluate_scalar(const CpuTable<double>& table, double x) { return evaluate_one(table, x); }

}  // namespace pace::cpu
