// Copying a plan into a block's shared memory.
#pragma once

#include "core/plan.h"
#include "cuda/pack.cuh"
#include "cuda/tuning.h"

namespace pace::cuda {

PACE_DEVICE char* shared_memory() {
  extern __shared__ Pack shared_packs[];
  return reinterpret_cast<char*>(shared_packs);
}

// Copies 16 bytes to shared memory, where they are once finish_staging() returns. Not waiting in
// between makes all of a block's staging cost one trip to memory.
PACE_DEVICE void start_copy(void* target, const void* source) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(uint32_t(__cvta_generic_to_shared(target))),
      "l"(source));
#else
  *static_cast<Pack*>(target) = *static_cast<const Pack*>(source);
#endif
}

PACE_DEVICE void finish_staging() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

PACE_DEVICE void stage_bytes(char* target, const void* source, int bytes) {
  PACE_NO_UNROLL
  for (int offset = threadIdx.x * sizeof(Pack); offset < bytes;
       offset += blockDim.x * sizeof(Pack)) {
    start_copy(target + offset, static_cast<const char*>(source) + offset);
  }
}

// The index, then the derivative's words as [word][piece][copy]. Neighbouring lanes read different
// copies, which lie in different banks.
template <class T>
struct Staging {
  using Table = ArrangedTable<T>;
  PlanRef<T> plan;
  int copies_log2;

  PACE_HD int word_bytes() const { return staged_word_bytes(plan, copies_log2); }
  PACE_HD int bytes() const { return staged_bytes(plan, copies_log2); }

  // All threads of the block call this, then finish_staging(), then table().
  PACE_DEVICE void stage(char* shared) const {
    auto* words = reinterpret_cast<Word<T>*>(shared + plan.layout.words_offset);
    const int pieces = plan.layout.pieces, copies = 1 << copies_log2;
    stage_bytes(shared, plan.bytes, plan.layout.words_offset);
    const int count = plan.words_per_piece();
    if (plan.order == 0) {
      PACE_NO_UNROLL
      for (int i = threadIdx.x; i < pieces * copies; i += blockDim.x) {
        const Word<T>* row = plan.stored_words() + (i >> copies_log2) * count;
        PACE_NO_UNROLL
        for (int index = 0; index < count; ++index)
          start_copy(words + index * pieces * copies + i, row + index);
      }
      return;
    }
    PACE_NO_UNROLL
    for (int i = threadIdx.x; i < pieces * count; i += blockDim.x) {
      const Word<T> word = plan.word(i % pieces, i / pieces);
      PACE_NO_UNROLL
      for (int copy = 0; copy < copies; ++copy)
        words[i << copies_log2 | (copy + threadIdx.x) & (copies - 1)] = word;
    }
  }

  PACE_DEVICE ArrangedTable<T> table(const char* shared) const {
    const auto* words = reinterpret_cast<const Word<T>*>(shared + plan.layout.words_offset);
    const int copies = 1 << copies_log2;
    return {IndexedTable<T>(kept(shared), plan.layout, plan.order),
            kept(words + (threadIdx.x & (copies - 1))), copies, plan.layout.pieces * copies};
  }
};

// A staged table that may be the hardware's, in a 16-bit format or in fixed point.
struct NarrowableTable : ArrangedTable<float> {
  static constexpr bool kMayBeNarrow = true;
  pace_dtype format;
};

template <class Staged>
PACE_DEVICE typename Staged::Table staged_table(const Staged& staging) {
  staging.stage(shared_memory());
  finish_staging();
  return staging.table(shared_memory());
}

}  // namespace pace::cuda
