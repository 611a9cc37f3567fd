// Frameworks may call us with subnormals flushed to zero or with another rounding mode.
#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace pace {

// IEEE's defaults for as long as it lives, on this thread and those that it starts.
class DefaultFloatMode {
 public:
  DefaultFloatMode(const DefaultFloatMode&) = delete;

#if defined(__x86_64__)
  DefaultFloatMode() : saved_(_mm_getcsr()) {
    if (was_changed()) _mm_setcsr(kDefault);
  }
  ~DefaultFloatMode() {
    if (was_changed()) _mm_setcsr(saved_);
  }

 private:
  static constexpr unsigned kDefault = 0x1f80, kStickyFlags = 0x3f;
  bool was_changed() const { return (saved_ & ~kStickyFlags) != kDefault; }
  unsigned saved_;
#else
  DefaultFloatMode() {
    fegetenv(&saved_);
    fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { fesetenv(&saved_); }

 private:
  fenv_t saved_;
#endif
};

}  // namespace pace
