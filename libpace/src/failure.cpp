#include "failure.h"

#include <cstdarg>
#include <cstdio>

namespace pace {
namespace {
thread_local char latest[sizeof Failure::message];
}

void fail(pace_status status, const char* format, ...) {
  Failure failure;
  failure.status = status;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(failure.message, sizeof failure.message, format, arguments);
  va_end(arguments);
  throw failure;
}

pace_status remember(pace_status status, const char* message) noexcept {
  snprintf(latest, sizeof latest, "%s", message);
  return status;
}

const char* last_message() noexcept { return latest; }

}  // namespace pace
