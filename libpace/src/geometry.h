// Orders and merges the dimensions of equally shaped views, so that kernels see as few as can be.
#pragma once

#include "core/space.h"
#include "view.h"

namespace pace {

class Geometry {
 public:
  // The operands of Elements, in their order. All but x may be null or have been left out.
  enum { kX, kGate, kOut, kGrad, kGradGate, kOperands };

  // `skipped_axis`, if any, stays at index 0.
  explicit Geometry(const View* const (&views)[kOperands], int skipped_axis = -1);

  int64_t count() const { return count_; }
  pace_dtype dtype() const { return dtype_; }

  // There is one part unless more than kSpaceDims dimensions remain, and none if it is empty.
  template <class Visit>
  void for_each_part(Visit visit) const {
    for (int64_t index = 0; index < parts_; ++index) visit(part(index));
  }

 private:
  struct Dimension {
    int64_t size;
    int64_t strides[kOperands];
  };

  Elements part(int64_t index) const;

  pace_dtype dtype_;
  int64_t count_ = 1, parts_ = 1;
  int ndim_ = 0;
  char* data_[kOperands];
  Dimension dims_[PACE_MAX_NDIM];  // the innermost first
};

}  // namespace pace
