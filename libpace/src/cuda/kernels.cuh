// The launches that the dispatch chooses among.
#pragma once

#include "backend.h"
#include "cuda/runtime.cuh"

namespace pace::cuda {

// Whether every element lies on a multiple of its size, as the packed kernels need.
inline bool is_aligned(const Elements& part) {
  uintptr_t bits = 0;
  for (const Operand* operand : {&part.x, &part.gate, &part.out}) {
    bits |= uintptr_t(operand->data);
    for (int d = 0; d < part.space.ndim; ++d) bits |= operand->strides[d];
  }
  return bits % size_of(part.dtype) == 0;
}

// prepare.cu: all of a plan but its answers.
template <class T>
void launch_prepare(const Launcher& launcher, const pace_table& table, pace_dtype x_dtype,
                    char* plan);

// scalar.cu: one element a thread; any table, dtype and alignment.
template <class T>
void launch_raw(const Launcher& launcher, const pace_table& table, const Elements& part,
                bool linear_scan);
template <class T>
void launch_planned(const Launcher& launcher, const PlanRef<T>& plan, const Elements& part);
template <class T>
void launch_fill_answers(const Launcher& launcher, const pace_table& table, pace_dtype dtype,
                         uint16_t* answers);
void launch_copy(const Launcher& launcher, const Elements& part);

// packed_*.cu: 16 bytes a thread, from shared memory. False if the table does not fit there.
template <class S, class T>
bool launch_staged(const Launcher& launcher, const PlanRef<T>& plan, const Elements& part,
                   FeedAids aids);
bool launch_high_degree(const Launcher& launcher, const PlanRef<float>& plan, const Elements& part,
                        FeedAids aids);
bool launch_exp_role(const Launcher& launcher, const PlanRef<float>& plan, const Elements& part,
                     FeedAids aids);
void launch_answers(const Launcher& launcher, const uint16_t* answers, const Elements& part,
                    FeedAids aids);

// Returns visit(S{}) if the packed kernels are built for this dtype in arithmetic T, else false.
template <class T, class Visit>
bool with_stored_type(pace_dtype dtype, Visit visit) {
  if (dtype == PACE_FLOAT32) return visit(float{});
  if constexpr (sizeof(T) == 8) {
    return dtype == PACE_FLOAT64 && visit(double{});
  } else {
    return visit(uint16_t{});
  }
}

template <class T>
struct SoftmaxPlans {
  PlanRef<T> exp, reciprocal;
};

template <class T>
struct NormPlan {
  PlanRef<T> rsqrt;
  Norm norm;
};

inline bool suits_held_rows(const pace_table& table) {
  return table.arithmetic == PACE_ARITHMETIC_WIDE && table.outside <= PACE_OUTSIDE_NAN;
}

// held_softmax.cu and held_norm.cu: each row stays in registers. False if these rows cannot.
bool launch_held_softmax(const Launcher& launcher, const SoftmaxPlans<float>& plans,
                         const Elements& starts, const Line& line);
bool launch_held_norm(const Launcher& launcher, const NormPlan<float>& plan, const Elements& starts,
                      const Line& line);

// streamed_rows.cu: any rows, read once for each pass.
template <template <class> class Plans, class T>
void launch_streamed(const Launcher& launcher, const Plans<T>& plans, const Elements& starts,
                     const Line& line);

// gradient.cu
template <class T>
void launch_gradient(const Launcher& launcher, const PlanRef<T>& slope, const Geometry& geometry,
                     const CoeffArray& result, double* sums, int slots, bool deterministic);

}  // namespace pace::cuda
