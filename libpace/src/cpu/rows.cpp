#include "cpu/batch.h"
#include "cpu/cpu.h"
#include "cpu/isa.h"
#include "cpu/threads.h"
#include "table.h"

namespace pace::cpu {
namespace {

template <class T>
struct Batch {
  T values[kBatch];
};

// One row, as elementwise code sees it.
Elements row_elements(pace_dtype dtype, const Line& line, const char* x, char* out) {
  Elements row{};
  row.space = {line.width, 1, {{line.width, 0, 0}}};
  row.dtype = dtype;
  row.x = {const_cast<char*>(x), {line.x_step}, line.x_step == size_of(dtype)};
  row.out = {out, {line.out_step}, line.out_step == size_of(dtype)};
  return row;
}

int batch_size(int64_t width, int64_t batch) {
  return int(smaller<int64_t>(kBatch, width - batch * kBatch));
}

template <class T>
void load_row(const Elements& row, std::vector<Batch<T>>& batches) {
  for (size_t b = 0; b < batches.size(); ++b) {
    load_batch(row, row.x, b * kBatch, batch_size(row.space.count, b), batches[b].values);
  }
}

// A row, converted to T in a buffer.
template <class T>
class BufferedRow {
 public:
  BufferedRow(const Line& line, const Norm* norm)
      : width_(line.width), batches_(ceil_div<int64_t>(width_, kBatch)) {
    if (!norm) return;
    load_columns(norm->weight, weight_);
    load_columns(norm->bias, bias_);
  }

  void load(const Elements& row) {
    row_ = &row;
    load_row(row, batches_);
  }

  T first() const { return batches_[0].values[0]; }

  template <class Op>
  T fold(Op op) const {
    constexpr size_t kBatchesPerPartial = 256;  // bounds the rounding error of a very long sum
    double total = Op::kIdentity;
    for (size_t start = 0; start < batches_.size(); start += kBatchesPerPartial) {
      T lanes[kBatch];
      PACE_EACH(e, kBatch) lanes[e] = Op::kIdentity;
      for (size_t b = start; b < smaller(batches_.size(), start + kBatchesPerPartial); ++b) {
        const int count = batch_size(width_, b);
        PACE_EACH(e, kBatch) {
          const T added = op.add(lanes[e], batches_[b].values[e]);
          lanes[e] = e < count ? added : lanes[e];
        }
      }
      for (int half = kBatch / 2; half > 0; half /= 2) {
        PACE_EACH(e, half) lanes[e] = Op::merge(lanes[e], lanes[e + half]);
      }
      total = Op::merge(total, double(lanes[0]));
    }
    return T(total);
  }

  template <class Map>
  BufferedRow& mapped(Map map) {
    for (Batch<T>& batch : batches_) map(batch.values);
    return *this;
  }

  template <class Finish>
  void write(Finish finish, const Norm*) {
    for (size_t b = 0; b < batches_.size(); ++b) {
      T y[kBatch];
      PACE_EACH(e, kBatch) y[e] = finish(batches_[b].values[e]);
      if (!weight_.empty()) PACE_EACH(e, kBatch) y[e] *= weight_[b].values[e];
      if (!bias_.empty()) PACE_EACH(e, kBatch) y[e] += bias_[b].values[e];
      store_batch(*row_, b * kBatch, batch_size(width_, b), y);
    }
  }

 private:
  void load_columns(const Columns& columns, std::vector<Batch<T>>& batches) const {
    if (!columns.data) return;
    batches.resize(batches_.size());
    load_row(row_elements(columns.dtype, {width_, columns.step, 0}, columns.data, nullptr),
             batches);
  }

  int64_t width_;
  std::vector<Batch<T>> batches_, weight_, bias_;
  const Elements* row_ = nullptr;
};

template <class T, class Process>
void for_each_row(const Geometry& geometry, const Line& line, const Norm* norm, Process process) {
  const int threads =
      int(smaller<int64_t>(thread_count(geometry.count() * line.width), geometry.count()));
  std::vector<BufferedRow<T>> buffers(threads, BufferedRow<T>(line, norm));
  geometry.for_each_part([&](const Elements& starts) {
    share_out(threads, starts.space.count, [&](int share, int64_t begin, int64_t end) {
      vectorised([&] {
        Elements row = row_elements(starts.dtype, line, nullptr, nullptr);
        for (int64_t r = begin; r < end; ++r) {
          row.x.data = starts.space.address(starts.x, r);
          row.out.data = starts.space.address(starts.out, r);
          buffers[share].load(row);
          process(buffers[share]);
        }
      });
    });
  });
}

// Out of line: this runs once a row, or on the hardware's slow arithmetic.
template <class T>
__attribute__((noinline)) T evaluate_scalar(const PlannedTable<T>& table, T x) {
  return evaluate_one(table, x);
}

template <class T>
__attribute__((noinline)) void weigh_narrow(const SoftmaxExp<PlannedTable<T>, T>& exp, T greatest,
                                            T (&values)[kBatch]) {
  for (T& value : values) exp(greatest, reinterpret_cast<T(&)[1]>(value));
}

template <class T>
void softmax_in(const pace_table& exp_table, const pace_table& reciprocal_table,
                const Geometry& geometry, const Line& line) {
  const ReadyTable<T> ready_exp(exp_table, kDtypeOf<T>),
      ready_reciprocal(reciprocal_table, kDtypeOf<T>);
  const bool narrow = ready_exp.plan().format != kDtypeOf<T>;
  const SoftmaxExp<ArrangedTable<T>, T> wide_exp(ready_exp.arranged());
  const SoftmaxExp<PlannedTable<T>, T> narrow_exp{PlannedTable<T>(ready_exp.plan())};
  const PlannedTable<T> reciprocal(ready_reciprocal.plan());
  const auto exp = [&](T greatest, T(&values)[kBatch]) {
    narrow ? weigh_narrow(narrow_exp, greatest, values) : wide_exp(greatest, values);
  };
  for_each_row<T>(geometry, line, nullptr, [&](BufferedRow<T>& row) {
    softmax_row<T>(row, exp, wide_exp.unit(),
                   [&](T sum) { return evaluate_scalar(reciprocal, sum); });
  });
}

template <class T>
void normalize_in(const pace_table& table, const Norm& norm, const Geometry& geometry,
                  const Line& line) {
  const ReadyTable<T> ready(table, kDtypeOf<T>);
  const PlannedTable<T> rsqrt(ready.plan());
  for_each_row<T>(geometry, line, &norm, [&](BufferedRow<T>& row) {
    normalize_row(row, 1 / T(line.width), norm,
                  [&](T variance) { return evaluate_scalar(rsqrt, variance); });
  });
}

}  // namespace

void softmax(const pace_table& exp, const pace_table& reciprocal, const Geometry& geometry,
             const Line& line) {
  with_arithmetic(softmax_dtype(exp, reciprocal, geometry.dtype()), geometry.dtype(),
                  [&](auto zero) { softmax_in<decltype(zero)>(exp, reciprocal, geometry, line); });
}

void normalize(const pace_table& rsqrt, const Norm& norm, const Geometry& geometry,
               const Line& line) {
  with_arithmetic(rsqrt.coeffs_dtype, geometry.dtype(),
                  [&](auto zero) { normalize_in<decltype(zero)>(rsqrt, norm, geometry, line); });
}

}  // namespace pace::cpu
