// The Row type of core/rows.h for a single row, whose columns fill the SIMD lanes.
#pragma once

#include "cpu/simd/rows.h"

namespace pace::cpu {
namespace {

template <class T>
class OneRow {
 public:
  // The row's last kBatch columns are kept in the buffer, after the whole batches.
  PACE_INLINE OneRow(const RowTask<T>& task, const RowMemory<T>& memory)
      : task_(task),
        memory_(memory),
        whole_(task.width / kBatch * kBatch),
        values_(memory.x),
        buffer_(memory.buffer) {
    const T* x = memory.x;
    first_ = x[0];
    if (whole_ == task.width) return;
    alignas(kVectorBytes) Batch<T> last = {};
    if (whole_) {
      copy_batch<T>(x + task.width - kBatch, last);
    } else {
      memcpy(last + kBatch - task.width, x, task.width * sizeof(T));
    }
    copy_batch<T>(last, buffer_ + whole_);
  }

  T first() const { return first_; }

  template <class Op>
  T fold(Op op) const {
    return fold_columns(*this, op, 0, task_.width);
  }

  template <class Op>
  PACE_INLINE T fold_span(const Op op, int64_t begin, int64_t end) const {
    alignas(kVectorBytes) Batch<T> totals;
    PACE_EACH(e, kBatch) totals[e] = Op::kIdentity;
    for (; begin + kBatch <= end; begin += kBatch) {
      PACE_EACH(e, kBatch) totals[e] = op.add(totals[e], values_[begin + e]);
    }
    if (const int rest = int(end - begin)) {
      PACE_EACH(e, kBatch) {
        const T added = op.add(totals[e], buffer_[begin + e]);
        totals[e] = e >= kBatch - rest ? added : totals[e];
      }
    }
    return merge_halves<Op, kBatch>(totals);
  }

  template <class Map>
  PACE_INLINE OneRow& mapped(Map map) {
    Stretch<T> whole{values_, buffer_, whole_, memory_.upcoming};
    Stretch<T> last{buffer_ + whole_, buffer_ + whole_, kBatch, memory_.upcoming};
    if (whole_ > 0) map(whole);
    if (whole_ < task_.width) map(last);
    values_ = buffer_;
    return *this;
  }

  template <class Finish>
  PACE_INLINE void write(Finish finish, const Norm* norm) {
    const T *weight = norm ? task_.weight : nullptr, *bias = norm ? task_.bias : nullptr;
    const int64_t width = task_.width;
    T* const out = memory_.out;
    for (int64_t done = 0; done < width; done += kBatch) {
      const T* values = (done < whole_ ? values_ : buffer_) + done;
      const int64_t column = smaller(done, width - kBatch);
      alignas(kVectorBytes) Batch<T> y;
      if (norm) prefetch<T>(memory_.upcoming, done);
      PACE_EACH(e, kBatch) y[e] = finish(values[e]);
      if (weight) PACE_EACH(e, kBatch) y[e] *= weight[column + e];
      if (bias) PACE_EACH(e, kBatch) y[e] += bias[column + e];
      if (column >= 0) {
        copy_batch<T>(y, out + column);
      } else {
        copy_batch<T>(y, buffer_);
        memmove(out, buffer_ - column, width * sizeof(T));
      }
    }
  }

 private:
  const RowTask<T>& task_;
  const RowMemory<T>& memory_;
  int64_t whole_;  // the columns in whole batches
  const T* values_;
  T* buffer_;
  T first_;
};

// The rows' totals go through their table as one batch. So where a row needs its scale, it begins
// the next row; the last one evaluates them all, and the rows finish in reverse.
template <class T>
PACE_STAGE void process_from(int index, const RowTask<T>& task, const RowMemory<T>* rows, int count,
                             Batch<T>& totals, Batch<T>& scales) {
  OneRow<T> row(task, rows[index]);
  const auto scale = [&](T total) {
    totals[index] = total;
    if (index + 1 < count) {
      process_from(index + 1, task, rows, count, totals, scales);
    } else {
      scale_batch(*task.scale, !task.exp, totals, scales);
    }
    return scales[index];
  };
  if (!task.exp) return normalize_row(row, 1 / T(task.width), task.norm, scale);
  const auto exp = [&](T greatest, const Stretch<T>& stretch) {
    alignas(kVectorBytes) Batch<T> each;
    PACE_EACH(e, kBatch) each[e] = greatest;
    weigh(*task.exp, each, stretch);
  };
  softmax_row<T>(row, exp, factor_of(*task.exp), scale);
}

template <class T>
void process_rows(const RowTask<T>& task, const RowMemory<T>* rows, int count) {
  alignas(kVectorBytes) Batch<T> totals, scales;
  PACE_EACH(e, kBatch) totals[e] = 1;
  process_from(0, task, rows, count, totals, scales);
}

}  // namespace
}  // namespace pace::cpu
