// An engine turns a batch of kPacks packs of x into results, in place. All threads of a block enter
// Engine::run together, which hands the engine to the loop of feed.cuh.
#pragma once

#include "core/roles.h"
#include "cuda/staging.cuh"

namespace pace::cuda {

// `gate` has the batch's elements as y does.
template <class S, class T, int N, int K>
PACE_DEVICE void narrow_gated(T (&y)[N], const Pack (&gate)[K], pace_dtype dtype, int order,
                              Pack (&result)[K]) {
  with_constant<S>(dtype, [&](auto known) {
    T factor[N];
    widen<S>(gate, known.value, factor);
    apply_gate(known.value, order, factor, y);
    narrow<S>(y, known.value, result);
  });
}

// Two loads give eight floats or four doubles, which is what 64 registers have room for.
constexpr int kLoadsInFlight = PACE_LOADS_IN_FLIGHT;

// Fewer where x is widened.
template <class S, class T>
constexpr int kBatchPacks = larger<int>(kLoadsInFlight * sizeof(S) / sizeof(T), 1);

// Looks up and evaluates, with the table in shared memory as `Staged` lays it out.
template <class S, class T, class Staged = Staging<T>, bool kSpecialisePlain = false>
struct TableEngine {
  using Stored = S;
  using Source = Staged;
  using Table = typename Staged::Table;
  static constexpr int kPacks = kBatchPacks<S, T>;

  Table table;
  pace_dtype dtype;

  // Most tables have no rules around their polynomials, and can get a loop with no trace of them.
  template <class Loop>
  PACE_DEVICE static void run(const Source& source, pace_dtype dtype, Loop loop) {
    Table table = staged_table(source);
    if constexpr (kSpecialisePlain) {
      if (table.switches.mode == Mode::kExtend && !table.switches.hardware) {
        table.switches = {Mode::kExtend, table.switches.has_origins, false};
        return loop(TableEngine{table, dtype});
      }
    }
    loop(TableEngine{table, dtype});
  }

  template <class Unit>
  PACE_DEVICE void operator()(Pack (&packs)[kPacks], bool has_gate, const Pack (&gate)[kPacks],
                              const Unit&) const {
    T x[kPacks * kPackSize<S>], y[kPacks * kPackSize<S>];
    widen<S>(packs, dtype, x);
    evaluate(table, x, y);
    if (has_gate) return narrow_gated<S>(y, gate, dtype, table.order, packs);
    narrow<S>(y, dtype, packs);
  }
};

// A staged table whose steps are rounded to a 16-bit format.
template <pace_dtype kFormat>
struct NarrowTable : ArrangedTable<float> {
  static constexpr bool kMayBeNarrow = true;
  static constexpr pace_dtype format = kFormat;
};

// float32 x through a table in the role of softmax's exp.
struct ExpRoleEngine {
  using Stored = float;
  using Source = Staging<float>;
  static constexpr int kPacks = kLoadsInFlight;

  ArrangedTable<float> table;
  pace_dtype format;

  template <class Loop>
  PACE_DEVICE static void run(const Source& source, pace_dtype, Loop loop) {
    loop(ExpRoleEngine{staged_table(source), source.plan.format});
  }

  template <class Unit>
  PACE_DEVICE void operator()(Pack (&packs)[kPacks], bool has_gate, const Pack (&gate)[kPacks],
                              const Unit&) const {
    float x[kPacks * 4], y[kPacks * 4];
    widen<float>(packs, PACE_FLOAT32, x);
    const auto apply = [&](auto in_format) {
      const SoftmaxExp<decltype(in_format), float> exp(in_format);
      evaluate_exp_role(exp, exp.unit(), x, y);
    };
    if (format == PACE_FLOAT32) {
      apply(table);
    } else {
      with_constant<uint16_t>(format, [&](auto known) { apply(NarrowTable<known.value>{table}); });
    }
    if (has_gate) return narrow_gated<float>(y, gate, PACE_FLOAT32, table.order, packs);
    narrow<float>(y, PACE_FLOAT32, packs);
  }
};

// Reads the result from all 65,536 answers for 16-bit x, whatever the table.
struct AnswerEngine {
  using Stored = uint16_t;
  using Source = const uint16_t*;
  static constexpr int kPacks = kLoadsInFlight;

  pace_dtype dtype;

  template <class Loop>
  PACE_DEVICE static void run(Source answers, pace_dtype dtype, Loop loop) {
    stage_bytes(shared_memory(), answers, kAnswerBytes);
    finish_staging();
    loop(AnswerEngine{dtype});
  }

  template <class Unit>
  PACE_DEVICE void operator()(Pack (&packs)[kPacks], bool has_gate, const Pack (&gate)[kPacks],
                              const Unit&) const {
    const auto* answers = reinterpret_cast<const uint16_t*>(shared_memory());
    PACE_EACH(k, kPacks) {
      uint16_t found[8];
      PACE_EACH(e, 8) found[e] = answers[element_of<uint16_t>(packs[k], e)];
      packs[k] = pack_of(found);
    }
    if (!has_gate) return;
    constexpr int kRoundedAlready = 1;
    float y[kPacks * 8];
    widen<uint16_t>(packs, dtype, y);
    narrow_gated<uint16_t>(y, gate, dtype, kRoundedAlready, packs);
  }
};

}  // namespace pace::cuda
