/* Assertions for the C tests, which are also valid C++. */
#ifndef CHECK_H
#define CHECK_H

#include <pace.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int failures = 0;

static inline void check(int holds, const char* text, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s (last error: %s)\n", line, text, pace_last_error());
  ++failures;
}

#define CHECK(condition) check((condition), #condition, __LINE__)
#define CHECK_OK(call) CHECK((call) == PACE_OK)
#define ZERO(object) memset(&(object), 0, sizeof(object))

static inline pace_array array_of(void* data, pace_dtype dtype, int32_t ndim,
                                  const int64_t* shape) {
  const pace_array array = {data, dtype, ndim, shape, NULL};
  return array;
}

static inline int finish(void) {
  printf("%d failures\n", failures);
  return failures != 0;
}

#endif
