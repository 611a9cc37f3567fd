// Entry points: versions, errors, devices and streams.
#include <cstdio>

#include "api/entry.h"

using namespace pace;

namespace {

pace_context checked_gpu_context(const pace_context* given) {
  const pace_context context = checked_context(given);
  PACE_REQUIRE(context.backend == PACE_CUDA,
               "this call needs a context whose backend is PACE_CUDA");
  return context;
}

}  // namespace

const char* pace_last_error(void) { return last_message(); }

const char* pace_version(void) { return PACE_VERSION; }

const char* pace_cuda_architectures(void) {
#ifdef PACE_CUDA_ARCHITECTURES
  return PACE_CUDA_ARCHITECTURES;
#else
  return "";
#endif
}

pace_status pace_cpu_instruction_set(const char** name) {
  return guarded([&] {
    PACE_REQUIRE(name, "name is NULL");
    *name = cpu::instruction_set();
  });
}

pace_status pace_cuda_device_count(int32_t* count) {
  return guarded([&] {
    PACE_REQUIRE(count, "count is NULL");
    *count = 0;
    *count = gpus().device_count();
  });
}

pace_status pace_cuda_device_name(int32_t device, char* name, size_t capacity) {
  return guarded([&] {
    PACE_REQUIRE(name && capacity > 0, "name is NULL or has no room");
    snprintf(name, capacity, "%s", gpus().device_name(device).c_str());
  });
}

pace_status pace_upload(void* destination, const void* source, size_t bytes,
                        const pace_context* given) {
  return guarded([&] {
    const pace_context context = checked_gpu_context(given);
    PACE_REQUIRE(destination && source, "the destination or the source is NULL");
    gpus().upload(destination, source, bytes, context);
  });
}

pace_status pace_synchronize(const pace_context* given, int32_t whole_device) {
  return guarded([&] {
    const pace_context context = checked_gpu_context(given);
    gpus().synchronize(context, whole_device != 0);
  });
}

pace_status pace_wait_for_stream(const pace_context* given, void* stream) {
  return guarded([&] {
    const pace_context context = checked_gpu_context(given);
    gpus().wait_for_stream(context, stream);
  });
}

pace_status pace_is_capturing(const pace_context* given, int32_t* capturing) {
  return guarded([&] {
    const pace_context context = checked_gpu_context(given);
    PACE_REQUIRE(capturing, "capturing is NULL");
    *capturing = gpus().is_capturing(context);
  });
}

pace_status pace_note_use(const pace_context* given, pace_use* use, int32_t record) {
  return guarded([&] {
    const pace_context context = checked_gpu_context(given);
    PACE_REQUIRE(use, "use is NULL");
    gpus().note_use(context, *use, record != 0);
  });
}

pace_status pace_is_finished(const pace_context* given, pace_use* use, int32_t* finished) {
  return guarded([&] {
    const pace_context context = checked_gpu_context(given);
    PACE_REQUIRE(use && finished, "use or finished is NULL");
    *finished = gpus().is_finished(context, *use);
  });
}

pace_status pace_restrict_gpus(const char* kernel, int32_t shared_bytes) {
  return guarded([&] {
    constexpr int kLeast = 48 << 10;
    PACE_REQUIRE(shared_bytes == 0 || shared_bytes >= kLeast,
                 "shared_bytes is %d; expected 0, or at least %d", shared_bytes, kLeast);
    gpus().restrict(kernel, shared_bytes);
  });
}

pace_status pace_last_kernel(const char** name) {
  return guarded([&] {
    PACE_REQUIRE(name, "name is NULL");
    *name = gpus().last_kernel();
  });
}
