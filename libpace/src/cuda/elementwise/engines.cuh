// An engine is the arithmetic of an elementwise kernel: it turns kPacks packs of x into results.
// All threads of a block enter Engine::run together, which hands the engine to the loop of
// feed.cuh.
#pragma once

#include "core/roles.h"
#include "cuda/staging.cuh"

namespace pace::cuda {

// Multiplies y by the gate, and rounds the products to packs of this dtype.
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

// The packs in a batch. There are fewer where x is widened, as that takes more registers.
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
      if (table.switches.mode == Mode::kExtend && table.switches.is_wide()) {
        table.switches = {Mode::kExtend, table.switches.has_origins, PACE_ARITHMETIC_WIDE};
        return loop(TableEngine{table, dtype});
      }
    }
    loop(TableEngine{table, dtype});
  }

  template <class Chunk>
  PACE_DEVICE void operator()(Pack (&packs)[kPacks], bool has_gate, const Pack (&gate)[kPacks],
                              const Chunk&) const {
    T x[kPacks * kPackSize<S>], y[kPacks * kPackSize<S>];
    widen<S>(packs, dtype, x);
    evaluate(table, x, y);
    if (has_gate) return narrow_gated<S>(y, gate, dtype, table.order, packs);
    narrow<S>(y, dtype, packs);
  }
};

// A table that does more than TableEngine allows: it is softmax's exp, has a 16-bit format, or is
// fixed-point.
template <class S>
struct RoleEngine {
  using Stored = S;
  using Source = Staging<float>;
  static constexpr int kPacks = kBatchPacks<S, float>;

  NarrowableTable table;
  pace_role role;
  pace_dtype dtype;

  template <class Loop>
  PACE_DEVICE static void run(const Source& source, pace_dtype dtype, Loop loop) {
    loop(RoleEngine{{staged_table(source), source.plan.format}, source.plan.role, dtype});
  }

  template <class Chunk>
  PACE_DEVICE void operator()(Pack (&packs)[kPacks], bool has_gate, const Pack (&gate)[kPacks],
                              const Chunk&) const {
    float x[kPacks * kPackSize<S>], y[kPacks * kPackSize<S>];
    widen<S>(packs, dtype, x);
    if (sizeof(S) == 4 && role == PACE_ROLE_EXP) {
      const SoftmaxExp<NarrowableTable, float> exp(table);
      evaluate_exp_role(exp, exp.factor(), x, y);
    } else {
      evaluate(table, x, y);
    }
    if (has_gate) return narrow_gated<S>(y, gate, dtype, table.order, packs);
    narrow<S>(y, dtype, packs);
  }
};

struct AnswerSource {
  const uint16_t* answers;
  AnswerWindow window;
};

// Reads the result from the 65,536 answers for 16-bit x, whatever the table. With kWindowed, only a
// window of them is in shared memory, and the rest come from global memory.
template <bool kWindowed>
struct AnswerEngine {
  using Stored = uint16_t;
  using Source = AnswerSource;
  static constexpr int kPacks = kLoadsInFlight;

  const Source& source;
  pace_dtype dtype;

  template <class Loop>
  PACE_DEVICE static void run(const Source& source, pace_dtype dtype, Loop loop) {
    if (kWindowed) {
      const int bytes = source.window.size * sizeof(uint16_t);
      PACE_EACH(sign, 2) {
        stage_bytes(shared_memory() + sign * bytes,
                    source.answers + (sign << 15) + source.window.first, bytes);
      }
    } else {
      stage_bytes(shared_memory(), source.answers, kAnswerBytes);
    }
    finish_staging();
    loop(AnswerEngine{source, dtype});
  }

  PACE_DEVICE uint16_t answer(uint32_t bits) const {
    const auto* staged = reinterpret_cast<const uint16_t*>(shared_memory());
    if (!kWindowed) return staged[bits];
    const uint32_t place = (bits & 0x7fff) - source.window.first;
    return place < source.window.size ? staged[place + (bits >> 15) * source.window.size]
                                      : __ldg(source.answers + bits);
  }

  template <class Chunk>
  PACE_DEVICE void operator()(Pack (&packs)[kPacks], bool has_gate, const Pack (&gate)[kPacks],
                              const Chunk&) const {
    PACE_EACH(k, kPacks) {
      uint16_t found[8];
      PACE_EACH(e, 8) found[e] = answer(element_of<uint16_t>(packs[k], e));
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
