// Two Row types: one row along the lanes, and a panel with a row in each lane. They add in the same
// order, so a row's bits do not depend on which of them it gets.
#pragma once

#include "cpu/simd/elementwise.h"

namespace pace::cpu {
namespace {

// A fold deals the columns out to kBatch totals, which are then merged in halves. The columns
// after the last whole batch go to the last totals. Spans longer than this are split first, which
// bounds the rounding error of a very long sum.
constexpr int64_t kLongestSpan = 256 * kBatch;

template <class Row, class Op>
PACE_STAGE auto fold_columns(const Row& row, const Op& op, int64_t begin, int64_t end) {
  if (end - begin <= kLongestSpan) return row.fold_span(op, begin, end);
  const int64_t middle = begin + round_up((end - begin) / 2, kLongestSpan);
  return Op::merge(fold_columns(row, op, begin, middle), fold_columns(row, op, middle, end));
}

template <class T, int N = kBatch>
PACE_INLINE void prefetch(const Upcoming& upcoming, int64_t first) {
  prefetch<T, N>(upcoming.x, first * upcoming.size);
  prefetch<T, N>(upcoming.out, first * upcoming.size);
}

// Whole batches of softmax's input, and where their weights go, which may be the same place.
template <class T>
struct Stretch {
  const T* values;
  T* weights;
  int64_t count;
  Upcoming upcoming;
};

template <int N, class T, class Table>
PACE_INLINE void weigh_with(const Table& table, const Batch<T>& greatest, Stretch<T> stretch) {
  const SoftmaxExp<Table, T> exp(table);
  for (int64_t first = 0; first < stretch.count; first += N) {
    alignas(kVectorBytes) T values[N];
    prefetch<T, N>(stretch.upcoming, first);
    PACE_EACH(e, N) values[e] = stretch.values[first + e] - greatest[first % kBatch + e];
    exp(T(0), values);
    copy_batch<T, N>(values, stretch.weights + first);
  }
}

template <class T, class Table>
PACE_STAGE void weigh_small(Table table, const Batch<T>& greatest, const Stretch<T>& stretch) {
  table.switches.mode = Mode::kExp;
  table.switches.hardware = false;
  weigh_with<kGroup<T>>(table, greatest, stretch);
}

// `greatest` holds a value for each place in a batch.
template <class T>
PACE_STAGE void weigh(const CpuTable<T>& exp, const Batch<T>& greatest, const Stretch<T>& stretch) {
  const auto small = [&](auto table) { weigh_small(table, greatest, stretch); };
  if (exp.switches.mode == Mode::kExp && with_small_table<2>(exp, small)) return;
  weigh_with<kBatch>(BatchTable<T>(exp), greatest, stretch);
}

template <class T>
PACE_INLINE T unit_of(const CpuTable<T>& exp) {
  return SoftmaxExp<BatchTable<T>, T>(BatchTable<T>(exp)).unit();
}

// Merges the second half of the totals into the first, until one is left.
template <class Op, int kCount, class T>
PACE_INLINE T merge_halves(const T* totals) {
  if constexpr (kCount == 1) {
    return totals[0];
  } else {
    T merged[kCount / 2];
    _Pragma("GCC unroll 1") PACE_EACH(e, kCount / 2) {
      merged[e] = Op::merge(totals[e], totals[e + kCount / 2]);
    }
    return merge_halves<Op, kCount / 2>(merged);
  }
}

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
      evaluate_batches(*task.scale, totals, kBatch, scales);
    }
    return scales[index];
  };
  if (!task.exp) return normalize_row(row, 1 / T(task.width), task.norm, scale);
  const auto exp = [&](T greatest, const Stretch<T>& stretch) {
    alignas(kVectorBytes) Batch<T> each;
    PACE_EACH(e, kBatch) each[e] = greatest;
    weigh(*task.exp, each, stretch);
  };
  softmax_row<T>(row, exp, unit_of(*task.exp), scale);
}

template <class T>
void process_rows(const RowTask<T>& task, const RowMemory<T>* rows, int count) {
  alignas(kVectorBytes) Batch<T> totals, scales;
  PACE_EACH(e, kBatch) totals[e] = 1;
  process_from(0, task, rows, count, totals, scales);
}

// A number for each row of a panel, with the arithmetic that the core does on one row's number.
template <class T>
struct alignas(kVectorBytes) Abreast {
  Batch<T> row;

  Abreast() = default;
  PACE_INLINE constexpr Abreast(T value) : row{} {
    for (T& each : row) each = value;
  }
  constexpr Abreast operator-() const { return -row[0]; }  // of a constant

  template <class Value>
  PACE_INLINE static Abreast of(Value value) {
    Abreast result;
    PACE_EACH(e, kBatch) result.row[e] = value(e);
    return result;
  }

  PACE_INLINE friend Abreast operator+(const Abreast& a, const Abreast& b) {
    return of([&](int e) { return a.row[e] + b.row[e]; });
  }
  PACE_INLINE friend Abreast operator-(const Abreast& a, const Abreast& b) {
    return of([&](int e) { return a.row[e] - b.row[e]; });
  }
  PACE_INLINE friend Abreast operator*(const Abreast& a, const Abreast& b) {
    return of([&](int e) { return a.row[e] * b.row[e]; });
  }
  PACE_INLINE friend Abreast fused(const Abreast& a, const Abreast& b, const Abreast& c) {
    return of([&](int e) { return pace::fused(a.row[e], b.row[e], c.row[e]); });
  }
  PACE_INLINE friend Abreast larger(const Abreast& a, const Abreast& b) {
    return of([&](int e) { return pace::larger(a.row[e], b.row[e]); });
  }
};

template <class T>
class Panel {
 public:
  Panel(const RowTask<T>& task, T* values, const Upcoming& upcoming)
      : task_(task), upcoming_(upcoming), columns_(reinterpret_cast<Abreast<T>*>(values)) {}

  Abreast<T> first() const { return columns_[0]; }

  template <class Op>
  Abreast<T> fold(const Op& op) const {
    return fold_columns(*this, op, 0, task_.width);
  }

  // The totals are counted from the last, so that the empty ones can be left out.
  template <class Op>
  PACE_INLINE Abreast<T> fold_span(const Op op, int64_t begin, int64_t end) const {
    const int64_t whole = end / kBatch * kBatch;
    int used = int(smaller<int64_t>(end - begin, kBatch));
    Abreast<T> totals[kBatch];
    for (int back = 0; back < used; ++back) {
      Abreast<T> total = Op::kIdentity;
      for (int64_t column = begin + kBatch - 1 - back; column < whole; column += kBatch) {
        total = op.add(total, columns_[column]);
      }
      totals[back] = end - back > whole ? op.add(total, columns_[end - 1 - back]) : total;
    }
    for (int half = kBatch / 2; half > 0; half /= 2) {
      for (; used > half; --used) {
        totals[used - 1 - half] = Op::merge(totals[used - 1], totals[used - 1 - half]);
      }
    }
    return totals[0];
  }

  template <class Map>
  Panel& mapped(Map map) {
    T* values = columns_->row;
    Stretch<T> all{values, values, task_.width * kBatch, upcoming_};
    map(all);
    return *this;
  }

  template <class Finish>
  PACE_INLINE void write(Finish finish, const Norm* norm) {
    for (int64_t column = 0; column < task_.width; ++column) {
      if (norm) prefetch<T>(upcoming_, column * kBatch);
      Abreast<T> y = finish(columns_[column]);
      if (norm && task_.weight) y = y * task_.weight[column];
      if (norm && task_.bias) y = y + task_.bias[column];
      columns_[column] = y;
    }
  }

 private:
  const RowTask<T>& task_;
  Upcoming upcoming_;
  Abreast<T>* columns_;
};

template <class T>
void process_panel(const RowTask<T>& task, T* values, const Upcoming& upcoming) {
  Panel<T> panel(task, values, upcoming);
  const auto scale = [&](const Abreast<T>& total) {
    Abreast<T> result;
    evaluate_batches(*task.scale, total.row, kBatch, result.row);
    return result;
  };
  if (!task.exp) return normalize_row(panel, Abreast<T>(1 / T(task.width)), task.norm, scale);
  const auto exp = [&](const Abreast<T>& greatest, const Stretch<T>& stretch) {
    weigh(*task.exp, greatest.row, stretch);
  };
  softmax_row<Abreast<T>>(panel, exp, unit_of(*task.exp), scale);
}

template <class T>
void to_panel(const T* rows, int64_t width, T* panel) {
  for (int64_t column = 0; column < width; column += Word<T>::kSlots) {
    words_to_slots<T>([&](int e) { return rows + e * width + column; },
                      *reinterpret_cast<Slots<T, kBatch>*>(panel + column * kBatch));
  }
}

// A row's last word may spill into the next row, so the last columns go first.
template <class T>
void from_panel(const T* panel, int64_t width, T* rows) {
  constexpr int kSlots = Word<T>::kSlots;
  for (int64_t column = (width - 1) / kSlots * kSlots; column >= 0; column -= kSlots) {
    slots_to_words<T>(
        *reinterpret_cast<const Slots<T, kBatch>*>(panel + column * kBatch),
        [&](int e, const char* word) { memcpy(rows + e * width + column, word, 16); });
  }
}

}  // namespace
}  // namespace pace::cpu
