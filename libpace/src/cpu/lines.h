// Converts lines of elements, of any dtype and step, to and from the arithmetic type.
#pragma once

#include <cstdlib>

#include "cpu/cpu.h"
#include "cpu/staging.h"

namespace pace::cpu {

constexpr int kMostRows = 16;                     // that a kernel takes together, outside a panel
constexpr int kLanesPerRow = kBatch / kMostRows;  // of the batch that holds the rows' totals

// The elements of rows that are taken together, so that they stay in the L1 cache.
template <class T>
constexpr int64_t kCachedCount = 8192 / sizeof(T);

// Whether neighbouring rows lie closer together than a row's elements, which are `step` bytes
// apart.
inline bool are_interleaved(const Operand& starts, int64_t step) {
  return std::abs(starts.strides[0]) < std::abs(step);
}

// Converts `count` elements that are `step` bytes apart.
template <class T>
void load_line(pace_dtype dtype, const char* source, int64_t step, int64_t count, T* values) {
  if (step == size_of(dtype)) return kernels<T>().widen(dtype, source, count, values);
  alignas(64) char staged[kStagedCount * sizeof(T)];
  for (int64_t done = 0; done < count; done += kStagedCount) {
    const int64_t length = smaller<int64_t>(count - done, kStagedCount);
    gather(size_of(dtype), source + done * step, step, length, staged);
    kernels<T>().widen(dtype, staged, length, values + done);
  }
}

template <class T>
void store_line(pace_dtype dtype, const T* values, int64_t count, char* target, int64_t step) {
  if (step == size_of(dtype)) return kernels<T>().narrow(dtype, values, count, target);
  alignas(64) char staged[kStagedCount * sizeof(T)];
  for (int64_t done = 0; done < count; done += kStagedCount) {
    const int64_t length = smaller<int64_t>(count - done, kStagedCount);
    kernels<T>().narrow(dtype, values + done, length, staged);
    scatter(size_of(dtype), staged, length, target + done * step, step);
  }
}

// A norm's weight or bias.
template <class T>
class PaddedColumns {
 public:
  PaddedColumns(const Columns& columns, int64_t width) {
    if (!columns.data) return;
    buffer_ = Buffer<T>(width + 2 * kBatch);
    if (size_of(columns.dtype) <= int(sizeof(T))) {
      load_line(columns.dtype, columns.data, columns.step, width, data());
    } else {
      for (int64_t c = 0; c < width; ++c) data()[c] = load<T>(columns.at(c), columns.dtype);
    }
  }

  T* data() const { return buffer_.data() ? buffer_.data() + kBatch : nullptr; }

 private:
  Buffer<T> buffer_;
};

}  // namespace pace::cpu
