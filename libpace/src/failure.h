// Failures travel as exceptions up to the C boundary, which turns them into codes.
#pragma once

#include <exception>

#include "pace.h"

namespace pace {

struct Failure : std::exception {
  pace_status status;
  char message[400];

  const char* what() const noexcept override { return message; }
};

[[noreturn]] __attribute__((format(printf, 2, 3))) void fail(pace_status status, const char* format,
                                                             ...);

// Keeps `message` for pace_last_error, and returns `status`.
pace_status remember(pace_status status, const char* message) noexcept;
const char* last_message() noexcept;

}  // namespace pace

// A macro, so that the message's arguments cost nothing on the good path.
#define PACE_REQUIRE(condition, ...) \
  ((condition) ? void() : ::pace::fail(PACE_ERROR_ARGUMENT, __VA_ARGS__))
