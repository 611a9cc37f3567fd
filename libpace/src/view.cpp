#include "view.h"

#include <algorithm>
#include <cinttypes>

#include "failure.h"
#include "overlap.h"

namespace pace {
namespace {
// No address space is larger, and sums of such extents cannot overflow.
constexpr int64_t kMaxExtent = int64_t{1} << 56;
}  // namespace

void require_dtype(pace_dtype dtype, const char* name) {
  PACE_REQUIRE(dtype >= PACE_FLOAT32 && dtype <= PACE_BFLOAT16,
               "%s has the unknown dtype %d; expected a pace_dtype value", name, dtype);
}

const char* name_of(pace_dtype dtype) {
  switch (pace_dtypes(dtype)) {
    case PACE_FLOAT32:
      return "float32";
    case PACE_FLOAT64:
      return "float64";
    case PACE_FLOAT16:
      return "float16";
    case PACE_BFLOAT16:
      return "bfloat16";
  }
  __builtin_unreachable();
}

View::View(const pace_array* array, const char* name, Need need) : name(name) {
  if (!array && need == kOptional) return;
  PACE_REQUIRE(array, "%s is NULL", name);
  require_dtype(array->dtype, name);
  PACE_REQUIRE(array->ndim >= 0 && array->ndim <= PACE_MAX_NDIM,
               "%s has %d dimensions; expected 0 to %d", name, array->ndim, PACE_MAX_NDIM);
  PACE_REQUIRE(array->shape || array->ndim == 0, "%s has a NULL shape", name);
  given = true;
  data = static_cast<char*>(array->data);
  dtype = array->dtype;
  ndim = array->ndim;
  for (int d = 0; d < ndim; ++d) {
    shape[d] = array->shape[d];
    strides[d] = 0;
    PACE_REQUIRE(shape[d] >= 0, "%s has the negative size %" PRId64 " in dimension %d", name,
                 shape[d], d);
  }
  if (std::count(shape, shape + ndim, 0)) return;
  count = 1;
  for (int d = ndim - 1; d >= 0; --d) {
    if (shape[d] > 1) strides[d] = array->strides ? array->strides[d] : count * size_of(dtype);
    int64_t reach;
    PACE_REQUIRE(!__builtin_mul_overflow(count, shape[d], &count) && count < kMaxExtent &&
                     !__builtin_mul_overflow(strides[d], shape[d] - 1, &reach) &&
                     reach < kMaxExtent && reach > -kMaxExtent,
                 "%s is too large: its size or strides reach past 2^56", name);
    (reach < 0 ? lowest : highest) += reach;
  }
  PACE_REQUIRE(data, "%s has NULL data but %" PRId64 " elements", name, count);
}

std::string View::shape_text() const {
  std::string text = "(";
  for (int d = 0; d < ndim; ++d) text += (d ? ", " : "") + std::to_string(shape[d]);
  return text + (ndim == 1 ? ",)" : ")");
}

void View::require_like(const View& other) const {
  if (!given || !other.given) return;
  PACE_REQUIRE(std::equal(shape, shape + ndim, other.shape, other.shape + other.ndim),
               "%s has shape %s; expected %s's, %s", name, shape_text().c_str(), other.name,
               other.shape_text().c_str());
  PACE_REQUIRE(dtype == other.dtype, "%s has dtype %s; expected %s's, %s", name, name_of(dtype),
               other.name, name_of(other.dtype));
}

void View::require_apart_from(const View& other) const {
  PACE_REQUIRE(!may_overlap(*this, other),
               "%s overlaps %s, and would overwrite input that has not been read yet", name,
               other.name);
}

void View::require_apart_from_or_same_as(const View& other) const {
  const bool same = data == other.data &&
                    std::equal(strides, strides + ndim, other.strides, other.strides + other.ndim);
  if (!same) require_apart_from(other);
}

void View::require_distinct_elements() const {
  PACE_REQUIRE(!may_overlap_itself(*this),
               "%s overlaps itself: with its strides, several elements share memory", name);
}

}  // namespace pace
