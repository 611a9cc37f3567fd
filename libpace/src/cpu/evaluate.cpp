#include "cpu/batch.h"
#include "cpu/cpu.h"
#include "cpu/isa.h"
#include "cpu/threads.h"
#include "table.h"

namespace pace::cpu {
namespace {

template <class T, int N, class Table>
void evaluate_range(const Table& table, const Elements& part, int64_t begin, int64_t end) {
  for (int64_t first = begin; first < end; first += N) {
    const int count = int(smaller<int64_t>(N, end - first));
    T x[N], y[N];
    load_batch(part, part.x, first, count, x);
    pace::evaluate(table, x, y);
    if (part.gate.data) {
      load_batch(part, part.gate, first, count, x);
      with_constant(part.dtype, [&](auto dtype) { apply_gate(dtype, table.order, x, y); });
    }
    store_batch(part, first, count, y);
  }
}

template <class T, int N, class Table>
void evaluate_all(const Table& table, const Geometry& geometry) {
  geometry.for_each_part([&](const Elements& part) {
    const int64_t count = part.space.count;
    share_out(thread_count(count), count, [&](int, int64_t begin, int64_t end) {
      vectorised([&] { evaluate_range<T, N>(table, part, begin, end); });
    });
  });
}

template <class T>
void evaluate_in(const pace_table& table, const Geometry& geometry, bool linear_scan) {
  const bool plan_pays = geometry.count() >= 128 + coeff_count(table) / 8;
  if (!table.plan && (linear_scan || !plan_pays)) {
    const Rules<T> rules = make_rules<T>(table, geometry.dtype(), true);
    return evaluate_all<T, 1>(RawTable<T>(table, rules, linear_scan), geometry);
  }
  const ReadyTable<T> ready(table, geometry.dtype());
  if (ready.plan().format != kDtypeOf<T>) {
    return evaluate_all<T, 1>(PlannedTable<T>(ready.plan()), geometry);
  }
  evaluate_all<T, kBatch>(ready.arranged(), geometry);
}

}  // namespace

void evaluate(const pace_table& table, const Geometry& geometry, bool linear_scan) {
  with_arithmetic(table.coeffs_dtype, geometry.dtype(),
                  [&](auto zero) { evaluate_in<decltype(zero)>(table, geometry, linear_scan); });
}

}  // namespace pace::cpu
