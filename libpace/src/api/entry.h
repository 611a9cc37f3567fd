// What every C entry point starts with: the exception barrier and the choice of back end.
#pragma once

#include <new>

#include "api/float_mode.h"
#include "api/table_checks.h"
#include "backend.h"
#include "failure.h"

namespace pace {

template <class Body>
pace_status guarded(Body body) noexcept {
  const DefaultFloatMode mode;
  try {
    body();
    return PACE_OK;
  } catch (const Failure& failure) {
    return remember(failure.status, failure.message);
  } catch (const std::bad_alloc&) {
    return remember(PACE_ERROR_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return remember(PACE_ERROR_INTERNAL, error.what());
  }
}

inline const Gpus& gpus() {
#ifdef PACE_CUDA_ARCHITECTURES
  return cuda::gpus();
#else
  fail(PACE_ERROR_UNAVAILABLE,
       "this libpace was built without CUDA, so it cannot use a GPU: put nvcc on PATH and build "
       "it again (give pip --force-reinstall --no-cache-dir)");
#endif
}

inline pace_context checked_context(const pace_context* given) {
  if (!given) return {};
  PACE_REQUIRE(given->backend == PACE_CPU || given->backend == PACE_CUDA,
               "the context's backend is %d; expected PACE_CPU or PACE_CUDA", given->backend);
  PACE_REQUIRE(!(given->flags & ~(PACE_LINEAR_SCAN | PACE_DETERMINISTIC | PACE_TRUST_POINTERS |
                                  PACE_PLAN_AT_REST)),
               "the context has unknown flags: 0x%x", given->flags);
  PACE_REQUIRE(uintptr_t(given->workspace) % 16 == 0, "the workspace is not 16-byte aligned");
  if (given->backend == PACE_CUDA) gpus();  // fails in a build without CUDA
  pace_context context = *given;
  if (!context.workspace) context.workspace_bytes = 0;
  return context;
}

// A GPU must be able to reach the memory that a call is about to use.
inline void require_reachable(std::initializer_list<NamedPointer> data,
                              const pace_context& context) {
  if (context.backend == PACE_CUDA && !(context.flags & PACE_TRUST_POINTERS))
    gpus().require_reachable(data, context);
}

// Checks as much of a table's memory as the host can see.
inline void require_usable(const pace_table& table, const pace_context& context) {
  if (context.backend == PACE_CPU) return require_good_points(table);
  if (table.plan) return require_reachable({{"the plan", table.plan}}, context);
  require_reachable(
      {{"coeffs", table.coeffs}, {"points", table.points}, {"origins", table.origins}}, context);
}

inline const Backend& backend_of([[maybe_unused]] const pace_context& context) {
#ifdef PACE_CUDA_ARCHITECTURES
  if (context.backend == PACE_CUDA) return cuda::backend();
#endif
  return cpu::backend();
}

}  // namespace pace
