// Rows of any width, stride and dtype. Each pass reads the row again, mostly from the L2 cache.
#include "cuda/kernels.cuh"
#include "cuda/rows/row_scale.cuh"

namespace pace::cuda {
namespace {

constexpr int kMostThreads = 512;

// A block is `rows` rows of `group` threads, both powers of two.
struct Team {
  int rows, group;
  bool rows_are_adjacent;  // in memory, so neighbouring threads take neighbouring rows

  PACE_DEVICE int row() const {
    return rows_are_adjacent ? threadIdx.x % rows : threadIdx.x / group;
  }
  PACE_DEVICE int member() const {
    return rows_are_adjacent ? threadIdx.x / rows : threadIdx.x % group;
  }
  PACE_DEVICE int spacing() const { return rows_are_adjacent ? rows : 1; }
};

struct RowPlace {
  const char* x;
  char* out;
  pace_dtype dtype;
  Line line;  // of width 0 for a thread whose row is past the end
  Team team;
  double* scratch;
};

struct Unmapped {
  template <class Values>
  PACE_DEVICE void operator()(Values&) const {}
};

template <class T, class Map = Unmapped>
struct StreamedRow {
  const RowPlace& place;
  Map map;

  PACE_DEVICE T first() const { return load<T>(place.x, place.dtype); }

  template <class Next>
  PACE_DEVICE StreamedRow<T, Next> mapped(Next next) const {
    return {place, next};
  }

  template <class Op>
  PACE_DEVICE T fold(Op op) const {
    double total = Op::kIdentity;
    each([&](int64_t, T value) { total = Op::merge(total, double(op.add(Op::kIdentity, value))); });
    const int member = place.team.member(), spacing = place.team.spacing();
    double* own = place.scratch + threadIdx.x;
    *own = total;
    __syncthreads();
    for (int half = place.team.group / 2; half > 0; half /= 2) {
      if (member < half) *own = Op::merge(*own, own[half * spacing]);
      __syncthreads();
    }
    total = own[-member * spacing];
    __syncthreads();
    return T(total);
  }

  template <class Finish>
  PACE_DEVICE void write(Finish finish, const Norm* norm) const {
    each([&](int64_t column, T value) {
      const auto at = [&](const Columns& columns) {
        return load<T>(columns.data + column * columns.step, columns.dtype);
      };
      value = finish(value);
      if (norm && norm->weight.data) value *= at(norm->weight);
      if (norm && norm->bias.data) value += at(norm->bias);
      store(place.out + column * place.line.out_step, place.dtype, value);
    });
  }

  template <class Visit>
  PACE_DEVICE void each(Visit visit) const {
    constexpr int kLoads = 4;
    const int group = place.team.group;
    const int64_t width = place.line.width;
    for (int64_t column = place.team.member(); column < width;) {
      T queue[kLoads] = {};
      PACE_EACH(l, kLoads) {
        const int64_t ahead = column + l * group;
        if (ahead < width) queue[l] = load<T>(place.x + ahead * place.line.x_step, place.dtype);
      }
      PACE_NO_UNROLL
      for (int l = 0; l < kLoads && column < width; ++l, column += group) {
        T value[1] = {queue[0]};
        PACE_EACH(k, kLoads - 1) queue[k] = queue[k + 1];
        map(value);
        visit(column, value[0]);
      }
    }
  }
};

template <class T>
PACE_DEVICE void process(StreamedRow<T> row, const SoftmaxPlans<T>& plans, int64_t) {
  const SoftmaxExp<PlannedTable<T>, T> exp{PlannedTable<T>(plans.exp)};
  softmax_row<T>(row, exp, exp.unit(),
                 [&](T sum) { return row_scale(plans.reciprocal, false, sum); });
}

template <class T>
PACE_DEVICE void process(StreamedRow<T> row, const NormPlan<T>& plan, int64_t width) {
  normalize_row(row, 1 / T(width), plan.norm,
                [&](T variance) { return row_scale(plan.rsqrt, true, variance); });
}

template <class T, class Plans>
__global__ void __launch_bounds__(kMostThreads, 2)
    streamed_kernel(const __grid_constant__ Plans plans, const __grid_constant__ Elements starts,
                    const Line line, const Team team) {
  __shared__ double scratch[kMostThreads];
  const Space& space = starts.space;
  for (int64_t first = int64_t(blockIdx.x) * team.rows; first < space.count;
       first += int64_t(gridDim.x) * team.rows) {
    const int64_t row = first + team.row(), safe_row = smaller(row, space.count - 1);
    RowPlace place{space.address(starts.x, safe_row),
                   space.address(starts.out, safe_row),
                   starts.dtype,
                   line,
                   team,
                   scratch};
    if (row != safe_row) place.line.width = 0;
    process(StreamedRow<T>{place, {}}, plans, line.width);
  }
}

Team team_for(const Elements& starts, const Line& line) {
  const auto power_for = [](int64_t count, int most) {
    return 1 << bit_width(uint32_t(smaller<int64_t>(count, most) - 1));
  };
  const bool adjacent =
      starts.space.count > 1 && std::abs(starts.x.strides[0]) < std::abs(line.x_step);
  const int most_group =
      adjacent ? kMostThreads / power_for(starts.space.width(), kWarp) : kMostThreads;
  const int group = power_for(ceil_div<int64_t>(line.width, 8), most_group);
  return {(adjacent || group > 128 ? kMostThreads : 128) / group, group, adjacent};
}

}  // namespace

template <template <class> class Plans, class T>
void launch_streamed(const Launcher& launcher, const Plans<T>& plans, const Elements& starts,
                     const Line& line) {
  const Team team = team_for(starts, line);
  const int64_t blocks =
      smaller<int64_t>(ceil_div<int64_t>(starts.space.count, team.rows), 1 << 20);
  launcher.launch(streamed_kernel<T, Plans<T>>, {int(blocks), team.rows * team.group}, plans,
                  starts, line, team);
}

template void launch_streamed(const Launcher&, const SoftmaxPlans<float>&, const Elements&,
                              const Line&);
template void launch_streamed(const Launcher&, const SoftmaxPlans<double>&, const Elements&,
                              const Line&);
template void launch_streamed(const Launcher&, const NormPlan<float>&, const Elements&,
                              const Line&);
template void launch_streamed(const Launcher&, const NormPlan<double>&, const Elements&,
                              const Line&);

}  // namespace pace::cuda
