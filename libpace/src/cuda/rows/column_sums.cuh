// The sums over all rows that are the gradients of a norm's weight and bias.
//
// A thread adds up its own columns over all its rows. Each block then leaves one set of sums in the
// workspace, and a last kernel adds those up. No order depends on timing, so the bits repeat.
#pragma once

#include "cuda/kernels.cuh"
#include "cuda/staging.cuh"

namespace pace::cuda {

// Where an array of sums has this column, counted from the start of the first pack. The first words
// of all packs come before their second words, if any, so neighbouring threads share no bank.
template <class T, int kPackSize, class Index>
PACE_DEVICE Index sum_index(Index packs, Index column) {
  constexpr int kSlots = Word<T>::kSlots;
  const std::make_unsigned_t<Index> at = column;
  return (at % kPackSize / kSlots * packs + at / kPackSize) * kSlots + at % kSlots;
}

// One thread's view of a set. Its rows' packs start `lead` columns early.
template <class T, int kPackSize>
struct OwnSums {
  const ColumnSums<T>& sums;
  T* set;
  int lead;

  template <class Index>
  PACE_DEVICE void add(Index column, const T (&grad)[kPackSize],
                       const T (&normalized)[kPackSize]) const {
    constexpr int kSlots = Word<T>::kSlots;
    Word<T>* words =
        reinterpret_cast<Word<T>*>(set) + std::make_unsigned_t<Index>(column + lead) / kPackSize;
    const auto add_to_array = [&](auto term) {
      PACE_EACH(half, kPackSize / kSlots) {
        Word<T> word = *words;
        PACE_EACH(s, kSlots) word.slot[s] = term(half * kSlots + s, word.slot[s]);
        *words = word;
        words += Index(sums.packs);
      }
    };
    if (sums.for_weight)
      add_to_array([&](int e, T sum) { return fused(grad[e], normalized[e], sum); });
    if (sums.for_bias) add_to_array([&](int e, T sum) { return grad[e] + sum; });
  }
};

template <class T>
PACE_DEVICE void clear_sums(T* sums, int64_t count) {
  PACE_NO_UNROLL
  for (int64_t i = threadIdx.x; i < count / Word<T>::kSlots; i += blockDim.x)
    reinterpret_cast<Word<T>*>(sums)[i] = {};
}

// A block's sums in shared memory: a set for each of its rows, and then each set's lead.
// All threads of the block call begin(), pass a barrier, add their terms, and call finish().
template <class T, int kPackSize>
class SharedSums {
 public:
  PACE_DEVICE SharedSums(const ColumnSums<T>& sums, char* shared, int sets)
      : sums_(sums), first_(reinterpret_cast<T*>(shared)), sets_(sets) {}

  template <class Share>
  PACE_DEVICE OwnSums<T, kPackSize> begin(const Share& share) const {
    clear_sums(first_, sets_ * sums_.set_size());
    const int lead = share.first_lead();
    if (sums_.arrays() && share.is_first_member()) leads()[share.row_in_block()] = lead;
    return {sums_, kept(first_ + share.row_in_block() * int(sums_.set_size())), lead};
  }

  // Adds up the sets into the block's one in the workspace.
  PACE_DEVICE void finish(int width) const {
    __syncthreads();
    const int packs = sums_.packs, set_size = sums_.set_size();
    PACE_NO_UNROLL
    for (int offset = 0; offset < set_size; offset += packs * kPackSize) {
      PACE_NO_UNROLL
      for (int column = threadIdx.x; column < width; column += blockDim.x) {
        T* const place =
            sums_.of_block(blockIdx.x) + offset + sum_index<T, kPackSize>(packs, column);
        T total = sums_.continued ? *place : 0;
        PACE_NO_UNROLL
        for (int set = 0; set < sets_; ++set)
          total += first_[set * set_size + offset +
                          sum_index<T, kPackSize>(packs, column + leads()[set])];
        *place = total;
      }
    }
  }

 private:
  PACE_DEVICE int* leads() const {
    return reinterpret_cast<int*>(first_ + sets_ * int(sums_.set_size()));
  }

  const ColumnSums<T>& sums_;
  T* first_;
  int sets_;
};

}  // namespace pace::cuda
