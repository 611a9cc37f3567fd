#include "cuda/choice.h"

#include <iterator>

#include "core/gradient.h"

namespace pace::cuda {
namespace {

constexpr const char* kNames[] = {
    "none",          "raw",       "planned",       "staged",       "staged role", "lane entries",
    "rotated words", "answers",   "answer window", "staged gate",  "staged sums", "planned sums",
    "channels",      "values",    "summed values", "value packs",  "column sums", "planned columns",
    "held",          "held grid", "streamed",      "streamed grid"};
static_assert(std::size(kNames) == int(Kernel::kStreamedGrid) + 1);

// Kernels are offered from the quickest down. The first one that can do the work and pays for its
// set-up is taken, unless the device's forced kernel can do the work.
class Chooser {
 public:
  explicit Chooser(const Device& device) : device_(device) {}

  void offer(const Choice& choice, bool can, bool pays = true) {
    if (!can || choice.shared_bytes > device_.shared_bytes_per_block) return;
    if (choice.kernel == device_.forced || (pays && chosen.kernel == Kernel::kNone))
      chosen = choice;
  }

  Choice chosen;

 private:
  const Device& device_;
};

// Whether every element lies on a multiple of its size.
bool is_aligned(const Elements& part) {
  uintptr_t bits = 0;
  for (const Operand* operand : {&part.x, &part.gate, &part.out, &part.grad, &part.grad_gate}) {
    bits |= uintptr_t(operand->data);
    for (int d = 0; d < part.space.ndim; ++d) bits |= operand->strides[d];
  }
  return bits % size_of(part.dtype) == 0;
}

// The packed kernels are not built for 16-bit x in float64 arithmetic.
template <class T>
bool can_be_packed(const Elements& part) {
  return is_aligned(part) && 2 * size_of(part.dtype) >= int(sizeof(T));
}

int64_t bytes_of(const Elements& part) { return part.space.count * size_of(part.dtype); }

// A table in shared memory with as many copies of its words as pay, beside `other_bytes`.
template <class T>
Choice staged(Kernel kernel, const Device& device, const PlanRef<T>& plan, int other_bytes,
              int64_t data_bytes) {
  const int log2 =
      copies_log2(device, most_word_copies_log2(plan.layout.pieces), staged_word_bytes(plan, 0),
                  plan.layout.words_offset + other_bytes, data_bytes);
  return {kernel, staged_bytes(plan, log2) + other_bytes, log2};
}

// Fetching the coefficients of degree 12 to 15 nearly fills shared memory's bandwidth, so two
// kernels do more to avoid bank conflicts. `plain` is the choice that they compete with.
void offer_high_degree(Chooser& chooser, const PlanRef<float>& plan, const Choice& plain,
                       bool pays) {
  if (plan.order > 0 || plan.words_per_piece() != kHighDegreeWords) return;
  const PlanLayout& layout = plan.layout;
  const bool all_copies = 1 << plain.copies_log2 == kMostWordCopies;
  const int all_log2 = bit_width(kMostWordCopies - 1), few_log2 = smaller(plain.copies_log2, 1);
  chooser.offer(
      {Kernel::kLaneEntries, staged_bytes(plan, all_log2) + lane_entry_bytes(layout), all_log2},
      has_lane_entries<float>(layout.pieces, layout.degree), pays && all_copies);
  chooser.offer({Kernel::kRotatedWords, staged_bytes(plan, few_log2), few_log2}, true,
                pays && !all_copies && layout.pieces > kMostWordCopies);
}

template <class T>
void offer_packed(Chooser& chooser, const Device& device, const pace_table& table,
                  const Elements& part) {
  const auto plan = PlanRef<T>::of(table, nullptr);
  const int64_t count = part.space.count;
  // A hardware table's derivative is rounded only in its input, which may be in the format already.
  const bool rounds =
      table.arithmetic == PACE_ARITHMETIC_FIXED ||
      (plan.format != kDtypeOf<T> && (plan.order == 0 || plan.format != part.dtype));
  const bool has_answers = is_aligned(part) && size_of(part.dtype) == 2 && plan.order == 0;
  const bool slow = rounds || sizeof(T) == 8;
  chooser.offer({Kernel::kAnswers, kAnswerBytes}, has_answers, answers_pay(slow, count));
  chooser.offer({Kernel::kAnswerWindow, answer_window_bytes(device)}, has_answers,
                slow && answers_pay(slow, count));
  if (!can_be_packed<T>(part) || (is_row_role(plan.role) && plan.role != PACE_ROLE_EXP)) return;
  if (rounds || plan.role == PACE_ROLE_EXP)
    return chooser.offer(staged(Kernel::kStagedRole, device, plan, 0, bytes_of(part)),
                         sizeof(T) == 4);
  const Choice plain = staged(Kernel::kStaged, device, plan, 0, bytes_of(part));
  if constexpr (sizeof(T) == 4) {
    if (part.dtype == PACE_FLOAT32 && !part.gate.data)
      offer_high_degree(chooser, plan, plain, count >= PACE_SMALL_COUNT);
  }
  chooser.offer(plain, true);
}

// Whether the kernels that hold a row in registers can take these rows.
bool can_be_held(const Device& device, const Elements& starts, const Line& line,
                 RowCapacity capacity) {
  const int size = size_of(starts.dtype);
  const bool contiguous = line.x_step == size && (!starts.out.data || line.out_step == size) &&
                          (!starts.grad.data || line.grad_step == size);
  return contiguous && is_aligned(starts) && line.width * size > kPackBytes &&
         starts.space.width() <= INT32_MAX / 16 &&
         split_row(device, starts.space.width(), packs_per_row(starts, line), capacity).group > 0;
}

// More packs a thread pay where they save warps, unless a row is left with so few threads that it
// moves in parts of sectors.
HeldSoftmax forward_build(const Device& device, const Elements& starts, const Line& line) {
  const auto split = [&](HeldSoftmax build) {
    return split_row(device, starts.space.width(), packs_per_row(starts, line),
                     softmax_capacity(size_of(starts.dtype), build));
  };
  const RowSplit usual = split(HeldSoftmax::kGrid), longer = split(HeldSoftmax::kLong);
  const bool pays = longer.group >= 4 && longer.cost < usual.cost;
  return pays || usual.group == 0 ? HeldSoftmax::kLong : HeldSoftmax::kGrid;
}

// Rows that are not evenly spaced take a launch for each run that is, so runs must be long.
bool holding_pays(const Elements& starts, const Line& line) {
  return starts.space.ndim == 1 || starts.space.width() * line.width >= 1 << 22;
}

// What fit gives for a reciprocal or an rsqrt, unless it is asked for something else.
bool is_usual_scale(const pace_table& table) {
  return table.reduction && table.arithmetic == PACE_ARITHMETIC_WIDE;
}

// The other outside modes would add a call or much code to a kernel that has no registers to spare.
bool can_scale_held_rows(const pace_table& table) { return table.outside <= PACE_OUTSIDE_NAN; }

// A norm's weight or bias must be contiguous and aligned, in float32 or in x's dtype.
bool can_be_held(const Columns& columns, pace_dtype x_dtype) {
  const int size = size_of(columns.dtype);
  return !columns.data || ((columns.dtype == PACE_FLOAT32 || columns.dtype == x_dtype) &&
                           columns.step == size && uintptr_t(columns.data) % size == 0);
}

}  // namespace

const char* name_of(Kernel kernel) { return kNames[int(kernel)]; }

Kernel kernel_named(const char* name) {
  for (size_t i = 0; i < std::size(kNames); ++i) {
    if (strcmp(name, kNames[i]) == 0) return Kernel(i);
  }
  return Kernel::kNone;
}

bool prefers_raw_table(Kernel forced, const pace_table& table, int64_t count, uint32_t flags) {
  if (table.plan) return false;
  if (flags & PACE_LINEAR_SCAN || forced == Kernel::kRaw) return true;
  return forced == Kernel::kNone && !plan_pays(table, count);
}

Choice choose_evaluation(const Device& device, const pace_table& table, const Elements& part,
                         uint32_t flags, bool has_room) {
  if (!has_room || prefers_raw_table(device.forced, table, part.space.count, flags))
    return {Kernel::kRaw};
  Chooser chooser(device);
  with_arithmetic(table.coeffs_dtype, part.dtype, [&](auto zero) {
    if (!part.grad.data) offer_packed<decltype(zero)>(chooser, device, table, part);
  });
  chooser.offer({Kernel::kPlanned}, true);
  return chooser.chosen;
}

Choice choose_gate_backward(const Device& device, const pace_table& table, const Elements& part,
                            uint32_t flags, bool has_room) {
  if (!has_room || prefers_raw_table(device.forced, table, part.space.count, flags) ||
      arithmetic_dtype(table.coeffs_dtype, part.dtype) == PACE_FLOAT64)
    return {};
  // The derivative takes no more room than the table.
  const auto plan = PlanRef<float>::of(table, nullptr);
  const int log2 =
      copies_log2(device, most_word_copies_log2(plan.layout.pieces), 2 * staged_word_bytes(plan, 0),
                  2 * plan.layout.words_offset, bytes_of(part));
  Chooser chooser(device);
  chooser.offer({Kernel::kStagedGate, 2 * staged_bytes(plan, log2), log2},
                is_aligned(part) && part.space.ndim <= 2 && part.space.count < int64_t{1} << 31,
                device.forced != Kernel::kPlanned);
  return chooser.chosen;
}

Choice choose_coefficient_sums(const Device& device, const pace_table& slope, const Elements& part,
                               uint32_t flags) {
  Chooser chooser(device);
  with_arithmetic(slope.coeffs_dtype, part.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto plan = PlanRef<T>::of(slope, nullptr);
    const int copy_bytes = plan.layout.pieces *
                           SumsLayout<T>{slope.degree, slope.derivative - 1}.sums_per_piece() *
                           sizeof(T);
    const int log2 =
        copies_log2(device, kMostSumCopiesLog2, copy_bytes, staged_bytes(plan, 0), bytes_of(part));
    Choice choice = staged(Kernel::kStagedSums, device, plan, copy_bytes << log2, bytes_of(part));
    choice.sum_copies_log2 = log2;
    chooser.offer(choice, can_be_packed<T>(part) && !(flags & PACE_DETERMINISTIC) &&
                              slope.arithmetic != PACE_ARITHMETIC_FIXED);
  });
  chooser.offer({Kernel::kPlannedSums}, true);
  return chooser.chosen;
}

Choice choose_softmax(const Device& device, const pace_table& exp, const pace_table& reciprocal,
                      const Elements& starts, const Line& line) {
  Chooser chooser(device);
  if (softmax_dtype(exp, reciprocal, starts.dtype) == PACE_FLOAT32) {
    const auto plan = PlanRef<float>::of(exp, nullptr);
    const bool has_grid = plan.layout.exp_grid.buckets > 0;
    const int grid_bytes = staged_grid_bytes(plan.layout.exp_grid);
    const int other_bytes = kGroupScratchBytes + plan_layout<float>(reciprocal).answers_offset;
    const bool backward = starts.grad.data, pays = holding_pays(starts, line);
    const auto can_hold = [&](HeldSoftmax build) {
      return can_be_held(device, starts, line, softmax_capacity(size_of(starts.dtype), build));
    };
    Choice with_grid{Kernel::kHeldGrid, grid_bytes + other_bytes};
    with_grid.build = backward ? HeldSoftmax::kBackward : forward_build(device, starts, line);
    chooser.offer(with_grid, has_grid && is_usual_scale(reciprocal) && can_hold(with_grid.build),
                  pays);
    chooser.offer(staged(Kernel::kHeld, device, plan, other_bytes, bytes_of(starts) * line.width),
                  !backward && can_scale_held_rows(reciprocal) && can_hold(HeldSoftmax::kAnyExp),
                  pays);
    chooser.offer({Kernel::kStreamedGrid, grid_bytes}, has_grid);
  }
  chooser.offer({Kernel::kStreamed}, true);
  return chooser.chosen;
}

Choice choose_norm(const Device& device, const pace_table& rsqrt, const Norm& norm,
                   const Elements& starts, const Line& line, int sum_arrays) {
  Chooser chooser(device);
  const int shared_bytes = kGroupScratchBytes + plan_layout<float>(rsqrt).answers_offset;
  bool can_hold = arithmetic_dtype(rsqrt.coeffs_dtype, starts.dtype) == PACE_FLOAT32 &&
                  can_scale_held_rows(rsqrt) &&
                  can_be_held(device, starts, line,
                              starts.grad.data ? norm_backward_capacity(size_of(starts.dtype))
                                               : kNormCapacity) &&
                  can_be_held(norm.weight, starts.dtype) && can_be_held(norm.bias, starts.dtype);
  if (can_hold && starts.grad.data) {
    const Grid grid = tile_norm_backward(device, starts, line, shared_bytes, sum_arrays).grid;
    can_hold = is_usual_scale(rsqrt) && starts.space.ndim == 1 && grid.blocks > 0 &&
               grid.shared_bytes <= device.shared_bytes_per_block;
  }
  chooser.offer({Kernel::kHeld, shared_bytes, 0, 0, is_usual_scale(rsqrt)}, can_hold,
                holding_pays(starts, line));
  chooser.offer({Kernel::kStreamed}, true);
  return chooser.chosen;
}

}  // namespace pace::cuda
