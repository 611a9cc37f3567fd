#pragma once

#include <cstdlib>
#include <new>
#include <utility>

#include "core/portable.h"

namespace pace::cpu {

// Zeroed memory that starts on a cache line.
template <class T>
class Buffer {
 public:
  static constexpr size_t kLineBytes = 64;

  Buffer() = default;
  explicit Buffer(size_t count) {
    if (count < PTRDIFF_MAX / sizeof(T)) block_ = std::calloc(count * sizeof(T) + kLineBytes, 1);
    if (!block_) throw std::bad_alloc();
  }
  Buffer(Buffer&& other) noexcept : block_(std::exchange(other.block_, nullptr)) {}
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(block_, other.block_);
    return *this;
  }
  ~Buffer() { std::free(block_); }

  // Null if there is none.
  T* data() const {
    return reinterpret_cast<T*>(round_up<uintptr_t>(uintptr_t(block_), kLineBytes));
  }

 private:
  void* block_ = nullptr;
};

}  // namespace pace::cpu
