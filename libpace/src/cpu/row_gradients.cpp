// The gradients of softmax and the norms: copies rows to scratch memory for the kernels, and back.
#include "cpu/lines.h"
#include "cpu/threads.h"

namespace pace::cpu {
namespace {

// The rows are dealt out in shares that depend on the call alone. Each has its own sums for the
// weight and the bias, so their bits do not depend on the threads.
int64_t share_count(int64_t rows, int64_t width) {
  return clamp<int64_t>(smaller(rows * width / kGrain, rows / 4), 1, 64);
}

// Calls visit(row, first column, columns) on stretches that cover the rows. If neighbouring rows
// share cache lines, the stretches are short, so that those lines are still there for the next row.
// Later columns go first, as loading a row's last ones spills into the next row.
template <class Visit>
void for_each_stretch(int rows, int64_t width, bool interleaved, Visit visit) {
  const int64_t length = interleaved ? kBatch : width;
  for (int64_t column = (width - 1) / length * length; column >= 0; column -= length)
    PACE_EACH(r, rows) visit(r, column, smaller(length, width - column));
}

// Calls kernel(share, rows) on all rows, and stores what it leaves in their `grad`.
template <class T, class Kernel>
void process_rows(const Geometry& geometry, const Line& line, int64_t shares, Kernel kernel) {
  constexpr int64_t kLongestInterleaved = 1 << 14;
  const int64_t width = line.width, padded = round_up<int64_t>(width, kSumLanes);
  const int threads = int(smaller<int64_t>(thread_count(geometry.count() * width), shares));
  geometry.for_each_part([&](const Elements& starts) {
    const Space& space = starts.space;
    const bool interleaved =
        space.count > 1 && width <= kLongestInterleaved && are_interleaved(starts.x, line.x_step);
    const int64_t at_once = clamp<int64_t>(kCachedCount<T> / padded, interleaved ? 16 : 1, kBatch);
    const int64_t room = round_up<int64_t>(at_once * padded, kBatch) + kBatch;
    const Buffer<T> scratch(threads * 4 * room);
    const int64_t length = ceil_div(space.count, shares);
    share_out(threads, space.count, length, [&](int thread, int64_t first, int64_t end) {
      T* const own = scratch.data() + thread * 4 * room;
      while (first < end) {
        const int64_t share = first / length;
        const int count = int(smaller(smaller(end, (share + 1) * length) - first, at_once));
        const GradientRows<T> rows{count, padded, own, own + room, own + 2 * room, own + 3 * room};
        const auto load = [&](const Operand& operand, int64_t step, T* values) {
          for_each_stretch(count, width, interleaved, [&](int r, int64_t column, int64_t columns) {
            load_line(starts.dtype, space.address(operand, first + r) + column * step, step,
                      columns, values + r * padded + column);
          });
        };
        load(starts.x, line.x_step, rows.x);
        load(starts.grad, line.grad_step, rows.grad);
        kernel(share, rows);
        const auto store = [&](int r, int64_t column, int64_t columns) {
          store_line(starts.dtype, rows.grad + r * padded + column, columns,
                     space.address(starts.out, first + r) + column * line.out_step, line.out_step);
        };
        if (starts.out.data) for_each_stretch(count, width, interleaved, store);
        first += count;
      }
    });
  });
}

template <class T>
void softmax_backward_in(const pace_table& exp, const pace_table& reciprocal,
                         const Geometry& geometry, const Line& line) {
  const int64_t rows = geometry.count();
  ReadyTable<T> ready_exp(exp, kDtypeOf<T>, rows * line.width);
  ready_exp.use_answers(exp, kDtypeOf<T>, rows * line.width);
  const ReadyTable<T> ready(reciprocal, kDtypeOf<T>, rows * kLanesPerRow);
  const RowTask<T> task{line.width, &ready_exp.table(), &ready.table(), {}, nullptr, nullptr};
  const int64_t shares = clamp<int64_t>(rows * line.width / kGrain, 1, rows);
  process_rows<T>(geometry, line, shares, [&](int64_t, const GradientRows<T>& some) {
    kernels<T>().softmax_backward(task, some);
  });
}

template <class T>
void normalize_backward_in(const pace_table& rsqrt, const Norm& norm, const NormGradients& results,
                           const Geometry& geometry, const Line& line) {
  const int64_t width = line.width, shares = share_count(geometry.count(), width);
  const ReadyTable<T> ready(rsqrt, kDtypeOf<T>, geometry.count() * kLanesPerRow);
  static constexpr float kOne = 1;
  const Columns ones{reinterpret_cast<char*>(const_cast<float*>(&kOne)), 0, PACE_FLOAT32};
  const PaddedColumns<T> weight(norm.weight.data ? norm.weight : ones, width);
  const RowTask<T> task{width, nullptr, &ready.table(), norm, weight.data(), nullptr};
  const Columns* wanted[] = {&results.weight, &results.bias};
  const Buffer<double> sums(results.any() ? 2 * shares * width : 0);
  const auto sums_of = [&](int which, int64_t share) {
    return wanted[which]->data ? sums.data() + (2 * share + which) * width : nullptr;
  };
  process_rows<T>(geometry, line, shares, [&](int64_t share, const GradientRows<T>& some) {
    kernels<T>().norm_backward(task, some, sums_of(0, share), sums_of(1, share));
  });
  for (int which = 0; which < 2; ++which) {
    double* total = sums_of(which, 0);
    if (!total) continue;
    for (int64_t share = 1; share < shares; ++share) {
      const double* own = sums_of(which, share);
      for (int64_t c = 0; c < width; ++c) total[c] += own[c];
    }
    for (int64_t c = 0; c < width; ++c) store(wanted[which]->at(c), wanted[which]->dtype, total[c]);
  }
}

}  // namespace

void softmax_backward(const pace_table& exp, const pace_table& reciprocal, const Geometry& geometry,
                      const Line& line) {
  with_arithmetic(softmax_dtype(exp, reciprocal, geometry.dtype()), PACE_FLOAT32, [&](auto zero) {
    softmax_backward_in<decltype(zero)>(exp, reciprocal, geometry, line);
  });
}

void normalize_backward(const pace_table& rsqrt, const Norm& norm, const NormGradients& results,
                        const Geometry& geometry, const Line& line) {
  with_arithmetic(rsqrt.coeffs_dtype, geometry.dtype(), [&](auto zero) {
    normalize_backward_in<decltype(zero)>(rsqrt, norm, results, geometry, line);
  });
}

}  // namespace pace::cpu
