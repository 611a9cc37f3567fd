#include "overlap.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

namespace pace {
namespace {

// The sums of stride * i over some dimensions, each i in [0, steps].
class Lattice {
 public:
  void add(int64_t stride, int64_t steps) {
    if (stride == 0 || steps == 0) return;
    stride = std::abs(stride);
    Term* term = std::find_if(terms_, terms_ + size_, [&](Term t) { return t.stride >= stride; });
    if (term == terms_ + size_ || term->stride != stride) {
      std::copy_backward(term, terms_ + size_, terms_ + size_ + 1);
      ++size_;
      *term = {stride, 0, 0, 0};
    }
    term->steps += steps;
  }

  bool has_sum_within(int64_t low, int64_t high) {
    int64_t reach = 0, divisor = 0;
    for (int k = 0; k < size_; ++k) {
      terms_[k].reach_below = reach;
      reach += terms_[k].stride * terms_[k].steps;
      terms_[k].divisor = divisor = std::gcd(divisor, terms_[k].stride);
    }
    return search(size_ - 1, low, high);
  }

 private:
  struct Term {
    int64_t stride, steps;
    int64_t reach_below, divisor;  // of the smaller terms; of those and this one
  };

  bool search(int k, int64_t low, int64_t high) {
    if (high < 0) return false;
    if (low <= 0 || --budget_ < 0) return true;
    if (k < 0) return false;
    const Term& term = terms_[k];
    if (high / term.divisor * term.divisor < low) return false;
    const int64_t least = ceil_div(larger<int64_t>(low - term.reach_below, 0), term.stride);
    for (int64_t i = smaller(term.steps, high / term.stride); i >= least; --i) {
      if (search(k - 1, low - i * term.stride, high - i * term.stride)) return true;
    }
    return false;
  }

  Term terms_[2 * PACE_MAX_NDIM];  // by rising stride
  int size_ = 0;
  int budget_ = 100000;
};

}  // namespace

bool may_overlap(const View& a, const View& b) {
  if (a.count == 0 || b.count == 0) return false;
  // How far b's highest element lies above a's lowest; each step in either view narrows that.
  const int64_t gap = int64_t(uintptr_t(b.data) + b.highest - uintptr_t(a.data) - a.lowest);
  const int64_t reach = (a.highest - a.lowest) + (b.highest - b.lowest);
  if (gap <= -size_of(b.dtype) || gap >= reach + size_of(a.dtype)) return false;
  Lattice lattice;
  for (const View* view : {&a, &b}) {
    for (int d = 0; d < view->ndim; ++d) lattice.add(view->strides[d], view->shape[d] - 1);
  }
  return lattice.has_sum_within(gap - size_of(a.dtype) + 1, gap + size_of(b.dtype) - 1);
}

bool may_overlap_itself(const View& view) {
  if (view.count < 2) return false;
  // Elements are distinct if each stride steps over all that the smaller strides reach.
  for (int d = 0; d < view.ndim; ++d) {
    if (view.shape[d] < 2) continue;
    const int64_t stride = std::abs(view.strides[d]);
    int64_t reach = size_of(view.dtype);
    for (int other = 0; other < view.ndim; ++other) {
      const int64_t inner = std::abs(view.strides[other]);
      if (other != d && inner <= stride) reach += inner * (view.shape[other] - 1);
    }
    if (stride < reach) return true;
  }
  return false;
}

}  // namespace pace
