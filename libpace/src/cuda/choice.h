// Chooses the kernel for a call, from the table, the arrays and the device alone. Nothing here
// touches a GPU or the memory that its arguments point to.
#pragma once

#include "core/row_gradients.h"
#include "core/space.h"
#include "cuda/rows/held_tiling.h"
#include "cuda/rows/stream_tiling.h"

namespace pace::cuda {

const char* name_of(Kernel kernel);
Kernel kernel_named(const char* name);  // kNone if there is none

struct Choice {
  Kernel kernel = Kernel::kNone;
  int shared_bytes = 0;      // for the tables, and for any sums beside them
  int copies_log2 = 0;       // of each word of coefficients in shared memory
  int sum_copies_log2 = 0;   // of a coefficient gradient's sums there
  bool usual_scale = false;  // a held norm's rsqrt is range-reduced, and not the hardware's
  HeldSoftmax build = HeldSoftmax::kAnyExp;
};

// Whether a call without a plan reads the caller's table as it is, rather than prepare one.
bool prefers_raw_table(Kernel forced, const pace_table& table, int64_t count, uint32_t flags);

// `has_room` says whether a table without a plan could get one in the workspace.
Choice choose_evaluation(const Device& device, const pace_table& table, const Elements& part,
                         uint32_t flags, bool has_room);
// kNone means that the two gradients are evaluated one after the other.
Choice choose_gate_backward(const Device& device, const pace_table& table, const Elements& part,
                            uint32_t flags, bool has_room);
Choice choose_coefficient_sums(const Device& device, const pace_table& slope, const Elements& part,
                               uint32_t flags);

// These go backward if the rows have a `grad`. `sum_arrays` counts the gradients of a norm's weight
// and bias that are wanted.
Choice choose_softmax(const Device& device, const pace_table& exp, const pace_table& reciprocal,
                      const Elements& starts, const Line& line);
Choice choose_norm(const Device& device, const pace_table& rsqrt, const Norm& norm,
                   const Elements& starts, const Line& line, int sum_arrays = 0);

}  // namespace pace::cuda
