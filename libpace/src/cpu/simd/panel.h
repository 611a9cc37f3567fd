// The Row type that is kBatch rows at once, one in each lane.
#pragma once

#include "cpu/simd/rows.h"

namespace pace::cpu {
namespace {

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
  PACE_STAGE Abreast<T> fold_span(const Op& given, int64_t begin, int64_t end) const {
    const Op op = given;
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
    scale_batch(*task.scale, !task.exp, total.row, result.row);
    return result;
  };
  if (!task.exp) return normalize_row(panel, Abreast<T>(1 / T(task.width)), task.norm, scale);
  const auto exp = [&](const Abreast<T>& greatest, const Stretch<T>& stretch) {
    weigh(*task.exp, greatest.row, stretch);
  };
  softmax_row<Abreast<T>>(panel, exp, factor_of(*task.exp), scale);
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
