// Entry points: checking, preparing and transposing tables.
#include <utility>

#include "api/entry.h"
#include "api/table_checks.h"

using namespace pace;

namespace {

pace_table without_plan(const pace_table* given) {
  pace_table table = checked_fields(given);
  table.plan = nullptr;
  table.derivative = 0;
  return table;
}

pace_status transpose(const pace_array* from_array, const char* from_name,
                      const pace_array* to_array, const char* to_name,
                      const pace_context* given_context) {
  return guarded([&] {
    const pace_context context = checked_context(given_context);
    View from(from_array, from_name);
    const View to(to_array, to_name);
    PACE_REQUIRE(from.ndim == 2, "%s has shape %s; expected two dimensions", from_name,
                 from.shape_text().c_str());
    std::swap(from.shape[0], from.shape[1]);
    std::swap(from.strides[0], from.strides[1]);
    from.name = "the transposed input";
    to.require_like(from);
    to.require_distinct_elements();
    to.require_apart_from(from);
    if (from.count == 0) return;
    const Backend& backend = backend_of(context);
    require_reachable({{from_name, from.data}, {to_name, to.data}}, context);
    backend.copy(Geometry({&from, nullptr, &to}), context);
  });
}

}  // namespace

pace_status pace_check_table(const pace_table* given) {
  return guarded([&] {
    const pace_table table = without_plan(given);
    require_good_points(checked_table(&table, table.coeffs_dtype));
  });
}

pace_status pace_plan_bytes(const pace_table* given, pace_dtype x_dtype, size_t* bytes) {
  return guarded([&] {
    const pace_table table = checked_fields(given);
    require_dtype(x_dtype, "x");
    PACE_REQUIRE(bytes, "bytes is NULL");
    *bytes = plan_bytes(table, x_dtype);
  });
}

pace_status pace_prepare(const pace_table* given, pace_dtype x_dtype, void* plan, size_t bytes) {
  return guarded([&] {
    const pace_table fields = without_plan(given), table = checked_table(&fields, x_dtype);
    const size_t needed = plan_bytes(table, x_dtype);
    PACE_REQUIRE(plan, "the plan is NULL");
    PACE_REQUIRE(uintptr_t(plan) % 16 == 0, "the plan is not 16-byte aligned");
    PACE_REQUIRE(bytes >= needed, "the plan has room for %zu bytes; it needs %zu", bytes, needed);
    require_good_points(table);
    cpu::prepare(table, x_dtype, static_cast<char*>(plan));
  });
}

pace_status pace_aos2soa(const pace_array* aos, const pace_array* soa,
                         const pace_context* context) {
  return transpose(aos, "aos", soa, "soa", context);
}

pace_status pace_soa2aos(const pace_array* soa, const pace_array* aos,
                         const pace_context* context) {
  return transpose(soa, "soa", aos, "aos", context);
}
