// Softmax and the norms: hands the caller's rows to the kernels, one by one or in panels.
#include "cpu/lines.h"
#include "cpu/threads.h"

namespace pace::cpu {
namespace {

// Moves the rows that begin at some elements through a thread's scratch memory and a kernel.
template <class T>
class Rows {
 public:
  Rows(const RowTask<T>& task, const Elements& starts, const Line& line)
      : kernels_(kernels<T>()),
        task_(task),
        starts_(starts),
        width_(line.width),
        size_(size_of(starts.dtype)),
        x_{starts.x, line.x_step},
        out_{starts.out, line.out_step} {
    // Panels spare short rows their horizontal sums, and use the whole of each cache line where
    // neighbouring rows share it. They must be well filled, and not take much memory.
    constexpr int kShortRow = 64, kFewestRows = 16, kLongestRow = 1 << 17;
    const bool interleaved =
        are_interleaved(starts.x, line.x_step) || are_interleaved(starts.out, line.out_step);
    in_panels_ = starts.space.count >= kFewestRows &&
                 (width_ < kShortRow || (interleaved && width_ <= kLongestRow));
    at_once_ = in_panels_ ? kBatch : int(clamp<int64_t>(kCachedCount<T> / width_, 1, kMostRows));
  }

  int rows_at_once() const { return at_once_; }

  // A panel and as much again to transpose it in, or a buffer for each row.
  int64_t scratch_count() const {
    return in_panels_ ? 2 * panel_count() : at_once_ * round_up<int64_t>(width_, kBatch);
  }

  void process(int64_t begin, int64_t end, T* scratch) const {
    for (int64_t first = begin; first < end; first += at_once_) {
      const int count = int(smaller<int64_t>(at_once_, end - first));
      if (!in_panels_) {
        process_rows(first, count, scratch);
        continue;
      }
      load_panel(first, count, scratch, scratch + panel_count());
      kernels_.process_panel(task_, scratch, after(address(x_, first), address(out_, first)));
      store_panel(first, count, scratch, scratch + panel_count());
    }
  }

 private:
  struct Side {
    const Operand& starts;
    int64_t step;
  };

  int64_t panel_count() const { return (width_ + Word<T>::kSlots) * kBatch; }

  // Whether these rows follow one another without a gap.
  bool are_one_block(const Side& side, int64_t first, int count) const {
    return side.step == size_ && side.starts.strides[0] == width_ * size_ &&
           starts_.space.place(side.starts, first).left_in_row >= count;
  }

  char* address(const Side& side, int64_t row) const {
    return starts_.space.address(side.starts, row);
  }

  // The row itself, if a kernel can use it where it lies.
  T* in_place(const Side& side, char* row) const {
    const bool usable = starts_.dtype == kDtypeOf<T> && side.step == size_;
    return usable && uintptr_t(row) % sizeof(T) == 0 ? reinterpret_cast<T*>(row) : nullptr;
  }

  // Guesses where the next turn's counterpart of this row is.
  Upcoming after(const char* x, const char* out) const {
    const auto next = [&](const Side& side, const char* row) {
      return reinterpret_cast<const char*>(uintptr_t(row) + at_once_ * side.starts.strides[0]);
    };
    if (x_.step != size_ || out_.step != size_) return {x, out, 0};
    return {next(x_, x), next(out_, out), size_};
  }

  void process_rows(int64_t first, int count, T* buffer) const {
    RowMemory<T> rows[kMostRows] = {};
    char* outs[kMostRows];
    for (int r = 0; r < count; ++r, buffer += round_up<int64_t>(width_, kBatch)) {
      char *x = address(x_, first + r), *out = outs[r] = address(out_, first + r);
      T *source = in_place(x_, x), *target = in_place(out_, out);
      if (!source) load_line(starts_.dtype, x, x_.step, width_, buffer);
      rows[r] = {source ? source : buffer, buffer, target ? target : buffer, after(x, out)};
    }
    kernels_.process_rows(task_, rows, count);
    for (int r = 0; r < count; ++r) {
      if (rows[r].out != rows[r].buffer) continue;
      store_line(starts_.dtype, rows[r].out, width_, outs[r], out_.step);
    }
  }

  // Columns are too far apart for the CPU to foresee the next.
  void prefetch_column(const char* start, int64_t column, int64_t step) const {
    const char* ahead = start + smaller(column + 8, width_ - 1) * step;
    for (int at = 0; at < kBatch * size_; at += 64) __builtin_prefetch(ahead + at);
  }

  void load_panel(int64_t first, int count, T* panel, T* rows) const {
    const pace_dtype dtype = starts_.dtype;
    if (are_one_block(x_, first, count)) {
      kernels_.widen(dtype, address(x_, first), count * width_, rows);
    } else if (x_.step == size_ && width_ >= kBatch / 4) {
      PACE_EACH(r, count) kernels_.widen(dtype, address(x_, first + r), width_, rows + r * width_);
    } else {
      const Place start = starts_.space.place(starts_.x, first);
      const bool adjacent = starts_.x.strides[0] == size_ && start.left_in_row >= count;
      alignas(64) char staged[kBatch * sizeof(T)];
      for (int64_t c = 0; c < width_; ++c) {
        if (!adjacent) gather(starts_, starts_.x, first, count, staged, c * x_.step);
        if (adjacent) prefetch_column(start.address, c, x_.step);
        const char* column = adjacent ? start.address + c * x_.step : staged;
        kernels_.widen(dtype, column, count, panel + c * kBatch);
      }
      return;
    }
    kernels_.to_panel(rows, width_, panel);
  }

  void store_panel(int64_t first, int count, const T* panel, T* rows) const {
    const pace_dtype dtype = starts_.dtype;
    if (are_one_block(out_, first, count)) {
      kernels_.from_panel(panel, width_, rows);
      kernels_.narrow(dtype, rows, count * width_, address(out_, first));
    } else if (out_.step == size_ && width_ >= kBatch / 4) {
      kernels_.from_panel(panel, width_, rows);
      PACE_EACH(r, count)
      kernels_.narrow(dtype, rows + r * width_, width_, address(out_, first + r));
    } else {
      const Place start = starts_.space.place(starts_.out, first);
      const bool adjacent = starts_.out.strides[0] == size_ && start.left_in_row >= count;
      alignas(64) char staged[kBatch * sizeof(T)];
      for (int64_t c = 0; c < width_; ++c) {
        if (adjacent) prefetch_column(start.address, c, out_.step);
        char* column = adjacent ? start.address + c * out_.step : staged;
        kernels_.narrow(dtype, panel + c * kBatch, count, column);
        if (!adjacent) scatter(starts_, starts_.out, first, count, staged, c * out_.step);
      }
    }
  }

  const Kernels<T>& kernels_;
  const RowTask<T>& task_;
  const Elements& starts_;
  int64_t width_;
  int size_;
  Side x_, out_;
  bool in_panels_;
  int at_once_;
};

template <class T>
void process_rows(const RowTask<T>& task, const Geometry& geometry, const Line& line) {
  geometry.for_each_part([&](const Elements& starts) {
    const Rows<T> rows(task, starts, line);
    const int64_t count = starts.space.count;
    const int64_t grain = round_up<int64_t>(ceil_div(kGrain, line.width), rows.rows_at_once());
    const int threads =
        int(smaller<int64_t>(thread_count(count * line.width), ceil_div(count, grain)));
    const Buffer<T> scratch(threads * rows.scratch_count());
    share_out(threads, count, grain, [&](int thread, int64_t begin, int64_t end) {
      rows.process(begin, end, scratch.data() + thread * rows.scratch_count());
    });
  });
}

}  // namespace

void softmax(const pace_table& exp, const pace_table& reciprocal, const Geometry& geometry,
             const Line& line) {
  const pace_dtype dtype = softmax_dtype(exp, reciprocal, geometry.dtype());
  with_arithmetic(dtype, dtype, [&](auto zero) {
    using T = decltype(zero);
    const int64_t count = geometry.count() * line.width;
    ReadyTable<T> ready_exp(exp, dtype, count);
    ready_exp.use_answers(exp, dtype, count);
    const ReadyTable<T> ready(reciprocal, dtype, geometry.count() * kLanesPerRow);
    process_rows<T>({line.width, &ready_exp.table(), &ready.table(), {}, nullptr, nullptr},
                    geometry, line);
  });
}

void normalize(const pace_table& rsqrt, const Norm& norm, const Geometry& geometry,
               const Line& line) {
  with_arithmetic(rsqrt.coeffs_dtype, geometry.dtype(), [&](auto zero) {
    using T = decltype(zero);
    const ReadyTable<T> ready(rsqrt, kDtypeOf<T>, geometry.count() * kLanesPerRow);
    const PaddedColumns<T> weight(norm.weight, line.width), bias(norm.bias, line.width);
    process_rows<T>({line.width, nullptr, &ready.table(), norm, weight.data(), bias.data()},
                    geometry, line);
  });
}

}  // namespace pace::cpu
