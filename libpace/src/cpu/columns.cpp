// Tables with columns: walks the caller's arrays, and hands the kernel a run at a time.
#include <algorithm>

#include "column_call.h"
#include "cpu/lines.h"
#include "cpu/threads.h"

namespace pace::cpu {
namespace {

// One thread's buffers, and the three ways of filling them. The work comes in numbered tasks.
template <class T>
class ColumnWalker {
 public:
  ColumnWalker(const CpuTable<T>& table, int pieces, const Elements& part, const ColumnSteps& steps)
      : table_(table), pieces_(pieces), part_(part), steps_(steps), size_(size_of(part.dtype)) {}

  static bool goes_across(const Elements& part, const ColumnSteps& steps) {
    return steps.count >= kBatch / 2 && steps.are_abreast(part);
  }

  static int64_t task_count(const Elements& part, const ColumnSteps& steps) {
    const int64_t positions = part.space.count;
    if (steps.shares_x) return ceil_div<int64_t>(positions, kBatch);
    if (goes_across(part, steps)) return positions * ceil_div(steps.count, kStagedCount);
    return ceil_div<int64_t>(positions, kStagedCount) * steps.count;
  }

  void run(int64_t begin, int64_t end, double* sums) {
    sums_ = sums;
    const bool across = goes_across(part_, steps_);
    for (int64_t task = begin; task < end; ++task)
      steps_.shares_x ? values(task) : across ? one_position(task) : one_column(task);
  }

 private:
  // A batch of positions, for all columns.
  void values(int64_t task) {
    constexpr int kMostColumns = kStagedCount / kBatch;
    const int64_t first = task * kBatch;
    const int count = int(smaller<int64_t>(kBatch, part_.space.count - first));
    read(part_.x, first, count, 0, x_);
    T total[kBatch] = {};
    for (int start = 0; start < steps_.count; start += kMostColumns) {
      const int columns = smaller(kMostColumns, steps_.count - start);
      for (int c = 0; c < columns; ++c) {
        std::fill_n(first_rows_ + c * kBatch, kBatch, (start + c) * pieces_);
        read(part_.gate, first, count, (start + c) * steps_.gate, gate_ + c * kBatch);
      }
      process(count, columns);
      for (int c = 0; c < columns; ++c) {
        if (steps_.sums_out) PACE_EACH(e, kBatch) total[e] += y_[c * kBatch + e];
        if (!steps_.sums_out) write(y_ + c * kBatch, first, count, (start + c) * steps_.out);
      }
    }
    if (steps_.sums_out) write(total, first, count, 0);
  }

  void one_column(int64_t task) {
    const int64_t first = task / steps_.count * kStagedCount;
    const int column = int(task % steps_.count);
    const int count = int(smaller<int64_t>(kStagedCount, part_.space.count - first));
    read(part_.x, first, count, column * steps_.x, x_);
    read(part_.gate, first, count, column * steps_.gate, gate_);
    std::fill_n(first_rows_, round_up(count, kBatch), column * pieces_);
    process(count, ceil_div(count, kBatch));
    write(y_, first, count, column * steps_.out);
  }

  void one_position(int64_t task) {
    const int runs = ceil_div(steps_.count, kStagedCount), start = int(task % runs) * kStagedCount;
    const int count = smaller(kStagedCount, steps_.count - start);
    const auto address = [&](const Operand& operand, int64_t step) {
      return part_.space.address(operand, task / runs) + start * step;
    };
    const auto read_across = [&](const Operand& operand, int64_t step, T* values) {
      if (!operand.data) return;
      gather(size_, address(operand, step), step, count, staged_);
      kernels_.widen(part_.dtype, staged_, count, values);
    };
    read_across(part_.x, steps_.x, x_);
    read_across(part_.gate, steps_.gate, gate_);
    PACE_EACH(e, round_up(count, kBatch)) first_rows_[e] = e < count ? (start + e) * pieces_ : 0;
    process(count, ceil_div(count, kBatch));
    if (!part_.out.data) return;
    kernels_.narrow(part_.dtype, y_, count, staged_);
    scatter(size_, staged_, count, address(part_.out, steps_.out), steps_.out);
  }

  void read(const Operand& operand, int64_t first, int count, int64_t shift, T* values) {
    if (!operand.data) return;
    gather(part_, operand, first, count, staged_, shift);
    kernels_.widen(part_.dtype, staged_, count, values);
  }

  void write(const T* values, int64_t first, int count, int64_t shift) {
    if (!part_.out.data) return;
    const bool is_stored_type = part_.dtype == kDtypeOf<T>;
    if (!is_stored_type) kernels_.narrow(part_.dtype, values, count, staged_);
    const char* source = is_stored_type ? reinterpret_cast<const char*>(values) : staged_;
    scatter(part_, part_.out, first, count, source, shift);
  }

  void process(int count, int batches) {
    kernels_.process_columns(table_, {part_.dtype, count, batches, steps_.shares_x, x_,
                                      part_.gate.data ? gate_ : nullptr, first_rows_, y_, sums_});
  }

  const Kernels<T>& kernels_ = kernels<T>();
  const CpuTable<T>& table_;
  const int pieces_;
  const Elements& part_;
  const ColumnSteps& steps_;
  const int size_;
  double* sums_ = nullptr;
  alignas(64) T x_[kStagedCount], gate_[kStagedCount], y_[kStagedCount];
  alignas(64) int first_rows_[kStagedCount];
  alignas(64) char staged_[kStagedCount * sizeof(T)];
};

// Whether a call only evaluates all columns at each x, and often enough to rearrange the table.
bool suits_value_runs(const ColumnCall& call, const Elements& part) {
  return call.steps.shares_x && !part.gate.data && !call.steps.sums_out &&
         call.steps.are_abreast(part) && part.space.count >= 4 * call.table.pieces;
}

template <class T>
void run_values(const CpuTable<T>& table, int pieces, const Elements& part,
                const ColumnSteps& steps) {
  const int slots = table.piece_bytes / sizeof(T), size = size_of(part.dtype);
  const Buffer<T> coeffs(size_t(pieces) * slots * steps.count + kBatch);
  const T* rows = reinterpret_cast<const T*>(table.words);
  PACE_EACH(column, steps.count) {
    PACE_EACH(i, pieces * slots) coeffs.data()[i * steps.count + column] = *rows++;
  }
  const int64_t grain = round_up<int64_t>(ceil_div<int64_t>(kGrain, steps.count), kBatch);
  const auto run = [&](int, int64_t begin, int64_t end) {
    constexpr int kMostColumns = 64;
    alignas(64) T x[kBatch], y[kBatch * (kMostColumns + 1)];
    alignas(64) char staged[sizeof x];
    for (int64_t first = begin; first < end; first += kBatch) {
      const int count = int(smaller<int64_t>(kBatch, end - first));
      gather(part, part.x, first, count, staged);
      kernels<T>().widen(part.dtype, staged, count, x);
      const Place out = part.space.place(part.out, first);
      for (int start = 0; start < steps.count; start += kMostColumns) {
        const int columns = smaller(kMostColumns, steps.count - start);
        kernels<T>().evaluate_values(table,
                                     {coeffs.data() + start, steps.count, count, columns, x, y});
        const bool is_block = columns == steps.count && steps.out == size &&
                              part.out.strides[0] == columns * size && out.left_in_row >= count;
        const int lines = is_block ? 1 : count, length = is_block ? count * columns : columns;
        PACE_EACH(line, lines) {
          char* target = part.space.address(part.out, first + line) + start * steps.out;
          store_line(part.dtype, y + line * length, length, target, steps.out);
        }
      }
    }
  };
  share_out(thread_count(part.space.count * steps.count), part.space.count, grain, run);
}

// Sums are taken in shares that depend on the call alone, so their bits do not depend on threads.
template <class T>
void run_columns_in(const ColumnCall& call) {
  const pace_table& table = call.table;
  const ReadyTable<T> ready(table, call.positions.dtype(), 0);
  const int64_t elements = call.positions.count() * table.columns;
  const int64_t per_share = call.grad_coeffs.first.data ? most_column_sums(table) : 0;
  const int64_t most_shares =
      per_share ? clamp<int64_t>(PACE_MAX_COEFFS / per_share, 1, 256) : 1 << 20;
  const int64_t shares = clamp<int64_t>(elements / larger(kGrain, 8 * per_share), 1, most_shares);
  const Buffer<double> buffer(shares * per_share);
  double* const sums = per_share ? buffer.data() : nullptr;

  call.positions.for_each_part([&](const Elements& part) {
    if (suits_value_runs(call, part))
      return run_values(ready.table(), int(table.pieces), part, call.steps);
    const int64_t tasks = ColumnWalker<T>::task_count(part, call.steps);
    const int64_t length = ceil_div(tasks, shares);
    share_out(thread_count(elements), tasks, length, [&](int, int64_t begin, int64_t end) {
      ColumnWalker<T> walker(ready.table(), int(table.pieces), part, call.steps);
      for (; begin < end; begin += length)
        walker.run(begin, smaller(begin + length, end), sums + begin / length * per_share);
    });
  });
  if (!sums) return;

  for (int64_t share = 1; share < shares; ++share)
    PACE_EACH(i, per_share) sums[i] += sums[share * per_share + i];
  const auto layout = SumsLayout<T>::under(ready.table());
  for (int row = 0; row < table.columns * table.pieces; ++row) {
    for (int k = 0; k <= table.degree; ++k) {
      const double total = layout.gradient(row, k, [&](int i) { return sums[i]; });
      call.grad_coeffs.put(int(row / table.pieces), int(row % table.pieces), k, total);
    }
  }
}

}  // namespace

void run_columns(const ColumnCall& call) {
  with_arithmetic(call.table.coeffs_dtype, call.positions.dtype(),
                  [&](auto zero) { run_columns_in<decltype(zero)>(call); });
}

}  // namespace pace::cpu
