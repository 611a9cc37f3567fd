// An engine turns packs of x into packs of results. All threads of a block construct it together
// from its Source; the kernels in contiguous.cuh and strided.cuh feed it.
#pragma once

#include "cuda/staging.cuh"

namespace pace::cuda {

template <class S, class T>
PACE_DEVICE Pack gated(T (&y)[kPackSize<S>], const Pack& gate, pace_dtype dtype, int order) {
  return with_constant<S>(dtype, [&](auto known) {
    T factor[kPackSize<S>];
    widen<S>(gate, known.value, factor);
    apply_gate(known.value, order, factor, y);
    return narrow<S>(y, known.value);
  });
}

// Looks up and evaluates, with the table in shared memory.
template <class S, class T>
class TableEngine {
 public:
  using Stored = S;
  using Source = Staging<T>;

  PACE_DEVICE TableEngine(const Source& source, pace_dtype dtype)
      : table_(staged_table(source)), dtype_(dtype) {}

  PACE_DEVICE Pack operator()(const Pack& pack, bool has_gate, const Pack& gate, int) const {
    T x[kPackSize<S>], y[kPackSize<S>];
    widen<S>(pack, dtype_, x);
    evaluate(table_, x, y);
    return has_gate ? gated<S>(y, gate, dtype_, table_.order) : narrow<S>(y, dtype_);
  }

  PACE_DEVICE void finish() const {}

 private:
  ArrangedTable<T> table_;
  pace_dtype dtype_;
};

// Reads the result from all 65,536 answers for 16-bit x, whatever the table.
class AnswerEngine {
 public:
  using Stored = uint16_t;
  using Source = const uint16_t*;

  PACE_DEVICE AnswerEngine(Source answers, pace_dtype dtype) : dtype_(dtype) {
    stage_bytes(shared_memory(), answers, kAnswerBytes);
    __syncthreads();
  }

  PACE_DEVICE Pack operator()(const Pack& x, bool has_gate, const Pack& gate, int) const {
    const auto* answers = reinterpret_cast<const uint16_t*>(shared_memory());
    uint16_t found[8];
    PACE_EACH(e, 8) found[e] = answers[element_of<uint16_t>(x, e)];
    if (!has_gate) return pack_of(found);
    constexpr int kRoundedAlready = 1;
    float y[8];
    widen<uint16_t>(pack_of(found), dtype_, y);
    return gated<uint16_t>(y, gate, dtype_, kRoundedAlready);
  }

  PACE_DEVICE void finish() const {}

 private:
  pace_dtype dtype_;
};

}  // namespace pace::cuda
