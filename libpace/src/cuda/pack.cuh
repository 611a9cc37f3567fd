// A pack is the 16 bytes of elements that one access moves. `S` is an element as it is stored:
// float, double, or uint16_t for both 16-bit types.
#pragma once

#include "core/dtype.h"
#include "cuda/threads.cuh"

namespace pace::cuda {

struct alignas(16) Pack {
  uint32_t word[4];
};

template <class S>
constexpr int kPackSize = sizeof(Pack) / sizeof(S);

// One access each. Left to itself, the compiler merges them with elementwise paths beside them.
PACE_DEVICE Pack load_pack(const void* address) {
  Pack pack;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.word[0]), "=r"(pack.word[1]), "=r"(pack.word[2]), "=r"(pack.word[3])
               : "l"(address));
  return pack;
}
PACE_DEVICE void store_pack(void* address, const Pack& pack) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(pack.word[0]),
               "r"(pack.word[1]), "r"(pack.word[2]), "r"(pack.word[3]));
}

template <class S>
PACE_DEVICE S element_of(const Pack& pack, int e) {
  if constexpr (sizeof(S) == 2) {
    return uint16_t(pack.word[e / 2] >> e % 2 * 16);
  } else if constexpr (sizeof(S) == 4) {
    return __uint_as_float(pack.word[e]);
  } else {
    return __hiloint2double(pack.word[2 * e + 1], pack.word[2 * e]);
  }
}

template <class S>
PACE_DEVICE Pack pack_of(const S (&elements)[kPackSize<S>]) {
  Pack pack;
  PACE_EACH(w, 4) {
    if constexpr (sizeof(S) == 2) {
      pack.word[w] = __byte_perm(elements[2 * w], elements[2 * w + 1], 0x5410);
    } else if constexpr (sizeof(S) == 4) {
      pack.word[w] = __float_as_uint(elements[w]);
    } else {
      pack.word[w] = w % 2 ? __double2hiint(elements[w / 2]) : __double2loint(elements[w / 2]);
    }
  }
  return pack;
}

// A bit for each of a pack's elements.
template <class S>
constexpr uint32_t kWholePack = (1u << kPackSize<S>)-1;

// These move the `live` elements one by one, `step` elements apart. The others read as `filling`,
// which is a word of the pack.
template <class S>
PACE_DEVICE Pack gather(const S* first, int64_t step, uint32_t live, uint32_t filling = 0) {
  S elements[kPackSize<S>];
  PACE_EACH(e, kPackSize<S>) {
    elements[e] = live >> e & 1 ? first[e * step] : element_of<S>({{filling, filling}}, 0);
  }
  return pack_of(elements);
}

template <class S>
PACE_DEVICE void scatter(S* first, int64_t step, uint32_t live, const Pack& pack) {
  PACE_EACH(e, kPackSize<S>) if (live >> e & 1) first[e * step] = element_of<S>(pack, e);
}

// A word whose elements are -infinity, in a dtype of 32 bits or fewer.
PACE_DEVICE uint32_t lowest_word(pace_dtype dtype) {
  return dtype == PACE_FLOAT32 ? 0xff800000 : dtype == PACE_FLOAT16 ? 0xfc00fc00 : 0xff80ff80;
}

// The greater of two such words, element by element. NaN loses.
PACE_DEVICE uint32_t greater_elements(uint32_t a, uint32_t b, pace_dtype dtype) {
  if (dtype == PACE_FLOAT32) return __float_as_uint(fmaxf(__uint_as_float(a), __uint_as_float(b)));
#if __CUDA_ARCH__ >= 800
  if (dtype == PACE_FLOAT16) asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if (dtype == PACE_BFLOAT16) asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  const auto half = [&](int shift) {
    return fmaxf(from_16_bits(a >> shift, dtype), from_16_bits(b >> shift, dtype));
  };
  return narrow_pair(half(0), half(16), dtype);
#endif
}

// The 16 bytes that start `kBytes` into `low` and go on into `high`.
template <int kBytes>
PACE_DEVICE Pack slide(const Pack& low, const Pack& high) {
  const auto word = [&](int w) { return w < 4 ? low.word[w % 4] : high.word[w % 4]; };
  Pack pack;
  PACE_EACH(w, 4) {
    pack.word[w] = __funnelshift_r(word(w + kBytes / 4), word(w + kBytes / 4 + 1), kBytes % 4 * 8);
  }
  return pack;
}

// Calls visit(dtype) with a compile-time constant: one branch a pack rather than one an element.
template <class S, class Visit>
PACE_DEVICE auto with_constant(pace_dtype dtype, Visit visit) {
  if constexpr (sizeof(S) > 2) {
    return visit(Known<kDtypeOf<S>>{});
  } else if (dtype == PACE_FLOAT16) {
    return visit(Known<PACE_FLOAT16>{});
  } else {
    return visit(Known<PACE_BFLOAT16>{});
  }
}

template <class S, class T>
PACE_DEVICE void widen(const Pack& pack, pace_dtype dtype, T (&values)[kPackSize<S>]) {
  with_constant<S>(dtype, [&](auto known) {
    PACE_EACH(e, kPackSize<S>) {
      if constexpr (sizeof(S) == 2) {
        values[e] = from_16_bits(element_of<S>(pack, e), known.value);
      } else {
        values[e] = element_of<S>(pack, e);
      }
    }
  });
}

template <class S, class T>
PACE_DEVICE Pack narrow(const T (&values)[kPackSize<S>], pace_dtype dtype) {
  return with_constant<S>(dtype, [&](auto known) {
    if constexpr (sizeof(S) == 2) {
      Pack pack;
      PACE_EACH(w, 4) pack.word[w] = narrow_pair(values[2 * w], values[2 * w + 1], known.value);
      return pack;
    } else {
      S elements[kPackSize<S>];
      PACE_EACH(e, kPackSize<S>) elements[e] = S(values[e]);
      return pack_of(elements);
    }
  });
}

// The same for a batch of packs.
template <class S, class T, int K>
PACE_DEVICE void widen(const Pack (&packs)[K], pace_dtype dtype, T (&values)[K * kPackSize<S>]) {
  with_constant<S>(dtype, [&](auto known) {
    PACE_EACH(k, K) {
      T part[kPackSize<S>];
      widen<S>(packs[k], known.value, part);
      PACE_EACH(e, kPackSize<S>) values[k * kPackSize<S> + e] = part[e];
    }
  });
}

template <class S, class T, int K>
PACE_DEVICE void narrow(const T (&values)[K * kPackSize<S>], pace_dtype dtype, Pack (&packs)[K]) {
  with_constant<S>(dtype, [&](auto known) {
    PACE_EACH(k, K) {
      T part[kPackSize<S>];
      PACE_EACH(e, kPackSize<S>) part[e] = values[k * kPackSize<S> + e];
      packs[k] = narrow<S>(part, known.value);
    }
  });
}

}  // namespace pace::cuda
