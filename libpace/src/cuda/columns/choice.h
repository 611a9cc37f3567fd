// Chooses the kernel for a table with columns. As in cuda/choice.h, nothing here touches a GPU.
#pragma once

#include "cuda/columns/tiling.h"

namespace pace::cuda {

// The kernel, and the tiling of its kind.
struct ColumnChoice {
  Kernel kernel = Kernel::kPlannedColumns;
  ColumnGrid values;
  ChannelTiling channels{};
  SweepTiling sweep{};

  // Takes a kernel that stages its columns, if it pays or a test has forced it.
  bool offer(const Device& device, Kernel offered, const ColumnGrid& tiling) {
    const bool can =
        tiling.grid.blocks && tiling.grid.shared_bytes <= device.shared_bytes_per_block;
    const bool pays = tiling.pays && device.forced != Kernel::kPlannedColumns;
    if (can && (pays || device.forced == offered)) kernel = offered;
    return kernel == offered;
  }
};

// Whether the packed kernel is taken, unless a test has forced the one that it competes with.
template <class T>
bool offer_value_packs(ColumnChoice& choice, const Device& device, const pace_table& table,
                       const Elements& part, const ColumnSteps& steps, Kernel rival) {
  const bool is_usual =
      table.degree < Word<float>::kSlots && table.derivative == steps.sums_out &&
      (table.outside == PACE_OUTSIDE_EXTEND || table.outside == PACE_OUTSIDE_ZERO);
  choice.values = tile_value_packs(device, PlanRef<T>::of(table, nullptr), part, steps);
  return is_usual && device.forced != rival &&
         choice.offer(device, Kernel::kValuePacks, choice.values);
}

// For the sum over the columns that is the gradient of vector values for x.
template <class T>
ColumnChoice choose_column_total(const Device& device, const pace_table& table,
                                 const Elements& part, const ColumnSteps& steps) {
  ColumnChoice choice;
  const int64_t warps = summing_warps(part, steps.count);
  if (sizeof(T) == 4 && has_aligned_elements(part, steps) && steps.count && part.space.ndim == 1) {
    if (offer_value_packs<T>(choice, device, table, part, steps, Kernel::kSummedValues))
      return choice;
    // With an odd count of slots, neighbouring pieces of a column lie in different banks.
    const int slots =
        summing_lanes_log2(steps.count) < 3 ? steps.count | 1 : round_up(steps.count, 8);
    choice.values = tile_all_columns(device, PlanRef<T>::of(table, nullptr), slots, warps,
                                     part.space.count * steps.count * size_of(part.dtype));
    if (choice.offer(device, Kernel::kSummedValues, choice.values)) return choice;
  }
  choice.values = {scalar_grid(device, warps * kWarp)};
  return choice;
}

// For all other work. `has_sums` says that there is a coefficient gradient.
template <class T>
ColumnChoice choose_columns(const Device& device, const pace_table& table, const Elements& part,
                            const ColumnSteps& steps, bool has_sums, bool is_ordered) {
  ColumnChoice choice;
  const auto plan = PlanRef<T>::of(table, nullptr);
  if constexpr (sizeof(T) == 4) {
    const bool may_stage = has_aligned_elements(part, steps);
    if (may_stage && has_sums && part.space.ndim <= 2) {
      choice.sweep = tile_sweep(device, plan, part, steps, true, is_ordered);
      if (choice.offer(device, Kernel::kColumnSums, choice.sweep)) return choice;
    } else if (may_stage && !has_sums && steps.shares_x) {
      if (offer_value_packs<T>(choice, device, table, part, steps, Kernel::kValues)) return choice;
      choice.values = tile_values(device, plan, part, steps);
      if (choice.offer(device, Kernel::kValues, choice.values)) return choice;
    } else if (may_stage && !has_sums) {
      choice.channels = tile_channels(device, plan, part, steps);
      if (choice.offer(device, Kernel::kChannels, choice.channels)) return choice;
    }
  }
  choice.sweep = tile_sweep(device, plan, part, steps, false, has_sums && is_ordered);
  return choice;
}

}  // namespace pace::cuda
