// What the kernels for tables with columns have in common.
#pragma once

#include "cuda/columns/tiling.h"
#include "cuda/kernels.cuh"
#include "cuda/staging.cuh"

namespace pace::cuda {

// Copies the plan's index to shared memory, and the words of column_of(slot) to each slot. In the
// table that it returns, a row is piece * slots + slot.
template <class T, class ColumnOf>
PACE_DEVICE ArrangedTable<T> stage_columns(const PlanRef<T>& plan, int slots, ColumnOf column_of) {
  const PlanLayout& layout = plan.layout;
  stage_bytes(shared_memory(), plan.bytes, layout.words_offset);
  auto* words = reinterpret_cast<Word<T>*>(shared_memory() + layout.words_offset);
  // A thread keeps to one slot for as long as it can, as finding a column takes divisions.
  const int sharers = larger(int(blockDim.x) / slots, 1),
            per_slot = layout.pieces * plan.words_per_piece();
  PACE_NO_UNROLL
  for (int task = threadIdx.x; task < slots * sharers; task += blockDim.x) {
    const int slot = task % slots, first_row = column_of(slot) * layout.pieces;
    PACE_UNROLL_BY(2)
    for (int i = task / slots; i < per_slot; i += sharers)
      words[i * slots + slot] = plan.word(first_row + i % layout.pieces, i / layout.pieces);
  }
  finish_staging();
  IndexedTable<T> index(shared_memory(), layout, plan.order);
  rule_out_hardware(index.switches);
  return {index, words, 1, layout.pieces * slots};
}

// The usual kind of table is of degree 3 at most, and extends, or with kMayZero is zero outside.
// Told that a table is one, of this order, the compiler drops half the instructions.
template <bool kMayZero>
PACE_DEVICE ArrangedTable<float> as_usual_kind(ArrangedTable<float> table, int order) {
  table.switches.mode =
      kMayZero && table.switches.mode == Mode::kZero ? Mode::kZero : Mode::kExtend;
  table.degree = Word<float>::kSlots - 1;
  table.order = order;
  return table;
}

// Calls work(table), as the usual kind if it is one.
template <bool kMayZero = true, class Work>
PACE_DEVICE void with_usual_kind(const ArrangedTable<float>& table, int order, Work work) {
  const Mode mode = table.switches.mode;
  const bool is_usual = table.degree < Word<float>::kSlots && table.order == order &&
                        (mode == Mode::kExtend || (kMayZero && mode == Mode::kZero));
  is_usual ? work(as_usual_kind<kMayZero>(table, order)) : work(table);
}

// Stands for an element's type where that is known only at run time, and may be misaligned.
struct AnyStored {};

template <class S>
using Loaded = std::conditional_t<std::is_same_v<S, AnyStored>, double, S>;

// Loading and widening are two steps, so that a batch's loads are all in flight at once.
template <class S>
PACE_DEVICE Loaded<S> load_element(char* address, pace_dtype dtype) {
  if constexpr (std::is_same_v<S, AnyStored>)
    return load<double>(address, dtype);
  else
    return *global<S>(address);
}

template <class T, class Stored, int N>
PACE_DEVICE void widen_each(const Stored (&stored)[N], pace_dtype dtype, T (&values)[N]) {
  with_constant<Stored>(dtype, [&](auto known) {
    PACE_EACH(e, N) {
      if constexpr (sizeof(Stored) == 2)
        values[e] = from_16_bits(stored[e], known.value);
      else
        values[e] = T(stored[e]);
    }
  });
}

// Stores values[e] at address(e) if exists(e).
template <class S, class T, int N, class Exists, class Address>
PACE_DEVICE void store_each(const T (&values)[N], pace_dtype dtype, Exists exists,
                            Address address) {
  if constexpr (std::is_same_v<S, AnyStored>) {
    PACE_EACH(e, N) {
      char* const target = address(e);
      if (exists(e)) store(target, dtype, values[e]);
    }
  } else {
    S stored[N];
    with_constant<S>(dtype, [&](auto known) {
      PACE_EACH(e, N) {
        if constexpr (sizeof(S) == 2)
          stored[e] = to_16_bits(values[e], known.value);
        else
          stored[e] = S(values[e]);
      }
    });
    PACE_EACH(e, N) {
      char* const target = address(e);
      if (exists(e)) *global<S>(target) = stored[e];
    }
  }
}

// A plan read where it lies. A row is column * pieces + piece.
template <class T>
struct UnstagedColumns : PlannedTable<T> {
  static constexpr bool kMayBeNarrow = false;

  PACE_DEVICE explicit UnstagedColumns(const PlanRef<T>& plan) : PlannedTable<T>(plan) {
    rule_out_hardware(this->switches);
  }
};

void launch_channels(const Launcher& launcher, const ChannelTiling& tiling,
                     const PlanRef<float>& plan, const Elements& part, int columns);
void launch_values(const Launcher& launcher, const ColumnGrid& tiling, const PlanRef<float>& plan,
                   const Elements& part, int columns);
void launch_value_packs(const Launcher& launcher, const ColumnGrid& tiling,
                        const PlanRef<float>& plan, const Elements& part, const ColumnSteps& steps);
// These two stage nothing if their grid has no shared memory.
template <class T>
void launch_summed_values(const Launcher& launcher, const ColumnGrid& tiling,
                          const PlanRef<T>& plan, const Elements& part, const ColumnSteps& steps);
template <class T>
void launch_sweep(const Launcher& launcher, const SweepTiling& tiling, const PlanRef<T>& plan,
                  const Elements& part, const ColumnSteps& steps, double* sums);
template <class T>
void launch_column_totals(const Launcher& launcher, const PlanRef<T>& slope, const double* sums,
                          const ColumnCoeffs& result);

}  // namespace pace::cuda
