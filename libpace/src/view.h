// A caller's array, checked and with its strides spelled out.
#pragma once

#include <string>

#include "core/dtype.h"

namespace pace {

void require_dtype(pace_dtype dtype, const char* name);
const char* name_of(pace_dtype dtype);

struct View {
  const char* name = "";
  char* data = nullptr;
  bool given = false;
  pace_dtype dtype = PACE_FLOAT32;
  int ndim = 0;
  int64_t count = 0;
  int64_t shape[PACE_MAX_NDIM];
  int64_t strides[PACE_MAX_NDIM];
  int64_t lowest = 0, highest = 0;  // the offsets of the outermost elements

  enum Need { kRequired, kOptional };
  View() {}  // an array that was left out
  View(const pace_array* array, const char* name, Need need = kRequired);
  View(const View&) = delete;

  std::string shape_text() const;

  // These pass if either array was left out.
  void require_like(const View& other) const;
  void require_apart_from(const View& other) const;
  void require_apart_from_or_same_as(const View& other) const;
  void require_distinct_elements() const;
};

}  // namespace pace
