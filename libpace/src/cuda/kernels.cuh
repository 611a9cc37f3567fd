// The launches that the back end chooses among: see Kernel.
#pragma once

#include "backend.h"
#include "cuda/choice.h"
#include "cuda/runtime.cuh"

namespace pace::cuda {

// Returns visit(S{}), with the type that the packed kernels of arithmetic T store this dtype as.
template <class T, class Visit>
auto with_stored_type(pace_dtype dtype, Visit visit) {
  switch (pace_dtypes(dtype)) {
    case PACE_FLOAT32:
      return visit(float{});
    case PACE_FLOAT64:
      if constexpr (sizeof(T) == 8) return visit(double{});
      break;
    case PACE_FLOAT16:
    case PACE_BFLOAT16:
      if constexpr (sizeof(T) == 4) return visit(uint16_t{});
      break;
  }
  fail(PACE_ERROR_INTERNAL, "a kernel was chosen that is not built for %s", pace::name_of(dtype));
}

// Writes all of a plan that evaluation reads, but for its answers.
template <class T>
void launch_prepare(const Launcher& launcher, const pace_table& table, pace_dtype x_dtype,
                    char* plan);

// ---- elementwise/ ----

template <class T>
void launch_raw(const Launcher& launcher, const pace_table& table, const Elements& part,
                bool linear_scan);
template <class T>
void launch_planned(const Launcher& launcher, const PlanRef<T>& plan, const Elements& part);
template <class T>
void launch_fill_answers(const Launcher& launcher, const pace_table& table, pace_dtype dtype,
                         uint16_t* answers);
void launch_copy(const Launcher& launcher, const Elements& part);

template <class T>
void launch_staged(const Launcher& launcher, const Choice& choice, const PlanRef<T>& plan,
                   const Elements& part, FeedAids aids);
void launch_staged_role(const Launcher& launcher, const Choice& choice, const PlanRef<float>& plan,
                        const Elements& part, FeedAids aids);
void launch_high_degree(const Launcher& launcher, const Choice& choice, const PlanRef<float>& plan,
                        const Elements& part, FeedAids aids);
void launch_answers(const Launcher& launcher, const Choice& choice, const uint16_t* answers,
                    const Elements& part, FeedAids aids);
void launch_gate_backward(const Launcher& launcher, const Choice& choice, const pace_table& table,
                          const PlanRef<float>& plan, const Elements& part);

// The float64 arrays in the workspace that a coefficient gradient's sums gather in.
struct Sums {
  double* data;
  int slots, size;

  PACE_HD double* slot(int64_t index) const { return data + index % slots * size; }
};

template <class T>
void launch_coefficient_sums(const Launcher& launcher, const Choice& choice,
                             const PlanRef<T>& slope, const Elements& part, Sums sums,
                             bool deterministic);
template <class T>
void launch_coefficient_totals(const Launcher& launcher, const PlanRef<T>& slope, Sums sums,
                               const CoeffArray& result);

// ---- rows/ ----

template <class T>
struct SoftmaxPlans {
  PlanRef<T> exp, reciprocal;
  ExpGrid::Map grid_map;
};

template <class T>
struct NormPlan {
  PlanRef<T> rsqrt;
  Norm norm;
};

void launch_held_softmax(const Launcher& launcher, const Choice& choice,
                         const SoftmaxPlans<float>& plans, const Elements& starts,
                         const Line& line);
void launch_held_norm(const Launcher& launcher, const Choice& choice, const NormPlan<float>& plan,
                      const Elements& starts, const Line& line);

// It goes backward if the rows have a `grad`.
template <class T>
void launch_streamed_softmax(const Launcher& launcher, const Choice& choice,
                             const SoftmaxPlans<T>& plans, const Elements& starts,
                             const Line& line);
template <class T>
void launch_streamed_norm(const Launcher& launcher, const NormPlan<T>& plan, const Elements& starts,
                          const Line& line);

// The workspace's sums for the gradients of a norm's weight and bias: see rows/column_sums.cuh.
// A set has an array for each of the two that is wanted.
template <class T>
struct ColumnSums {
  T* workspace;  // a set for each block
  int64_t packs;
  int pack_size;
  bool for_weight, for_bias;
  bool continued;  // from an earlier launch

  PACE_HD int arrays() const { return for_weight + for_bias; }
  PACE_HD int64_t set_size() const { return arrays() * packs * pack_size; }
  PACE_HD T* of_block(int block) const { return workspace + block * set_size(); }
};

// These two return the count of sets that they write, which launch_column_totals adds up.
int launch_held_norm_backward(const Launcher& launcher, const Choice& choice,
                              const NormPlan<float>& plan, const ColumnSums<float>& sums,
                              const Elements& starts, const Line& line);
template <class T>
int launch_streamed_norm_backward(const Launcher& launcher, const NormPlan<T>& plan,
                                  const ColumnSums<T>& sums, const Elements& starts,
                                  const Line& line);
template <class T>
void launch_column_totals(const Launcher& launcher, const ColumnSums<T>& sums, int sets,
                          pace_dtype dtype, int64_t width, const NormGradients& results);

}  // namespace pace::cuda
