// What every C entry point starts with: the exception barrier and the choice of back end.
#pragma once

#include <new>

#include "backend.h"
#include "failure.h"
#include "float_mode.h"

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

inline const GpuBackend& gpu_backend() {
#ifdef PACE_CUDA_ARCHITECTURES
  return cuda::backend();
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
  pace_context context = *given;
  if (!context.workspace) context.workspace_bytes = 0;
  return context;
}

inline const Backend& backend_of(const pace_context& context) {
  return context.backend == PACE_CUDA ? gpu_backend() : cpu::backend();
}

}  // namespace pace
