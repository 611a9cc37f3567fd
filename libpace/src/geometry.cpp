#include "geometry.h"

#include <algorithm>

namespace pace {

Geometry::Geometry(const View* const (&views)[kOperands], int skipped_axis) {
  const View& x = *views[kX];
  const auto is_given = [&](int o) { return views[o] && views[o]->given; };
  dtype_ = x.dtype;
  for (int o = 0; o < kOperands; ++o) data_[o] = is_given(o) ? views[o]->data : nullptr;
  if (x.count == 0) {
    count_ = parts_ = 0;
    return;
  }
  // Memory is walked upward in the order of the operand that is written.
  const int leader = is_given(kOut) ? kOut : kX;
  for (int d = 0; d < x.ndim; ++d) {
    if (x.shape[d] == 1 || d == skipped_axis) continue;
    Dimension& dim = dims_[ndim_++];
    dim.size = x.shape[d];
    for (int o = 0; o < kOperands; ++o) dim.strides[o] = is_given(o) ? views[o]->strides[d] : 0;
    count_ *= dim.size;
    if (dim.strides[leader] >= 0) continue;
    for (int o = 0; o < kOperands; ++o) {
      data_[o] += dim.strides[o] * (dim.size - 1);
      dim.strides[o] = -dim.strides[o];
    }
  }
  std::sort(dims_, dims_ + ndim_, [&](const Dimension& a, const Dimension& b) {
    return a.strides[leader] < b.strides[leader];
  });

  if (ndim_ == 0) {
    const int64_t size = size_of(dtype_);
    dims_[ndim_++] = {1, {size, size, size, size, size}};
  }
  int last = 0;
  for (int d = 1; d < ndim_; ++d) {
    Dimension& inner = dims_[last];
    bool continues = true;
    for (int o = 0; o < kOperands; ++o) {
      continues &= dims_[d].strides[o] == inner.strides[o] * inner.size;
    }
    if (continues) {
      inner.size *= dims_[d].size;
    } else {
      dims_[++last] = dims_[d];
    }
  }
  ndim_ = last + 1;
  for (int d = kSpaceDims; d < ndim_; ++d) parts_ *= dims_[d].size;
}

Elements Geometry::part(int64_t index) const {
  Elements part{};
  part.dtype = dtype_;
  Space& space = part.space;
  space.ndim = smaller(ndim_, kSpaceDims);
  space.count = 1;
  for (int d = 0; d < space.ndim; ++d) {
    // The outermost size is never divided by.
    space.sizes[d] = d + 1 < space.ndim ? Divider::by(dims_[d].size) : Divider{dims_[d].size, 0, 0};
    space.count *= dims_[d].size;
  }
  Operand* const operands[] = {&part.x, &part.gate, &part.out, &part.grad, &part.grad_gate};
  for (int o = 0; o < kOperands; ++o) {
    if (!data_[o]) continue;
    Operand& operand = *operands[o];
    operand.data = data_[o];
    operand.dense = true;
    int64_t dense_stride = size_of(dtype_), outer = index;
    for (int d = 0; d < space.ndim; ++d) {
      operand.strides[d] = dims_[d].strides[o];
      operand.dense &= operand.strides[d] == dense_stride;
      dense_stride *= dims_[d].size;
    }
    for (int d = space.ndim; d < ndim_; ++d) {
      operand.data += outer % dims_[d].size * dims_[d].strides[o];
      outer /= dims_[d].size;
    }
  }
  return part;
}

}  // namespace pace
