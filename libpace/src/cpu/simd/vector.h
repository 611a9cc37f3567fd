// The compiler's vector types, and the few operations on them that a loop cannot express.
// Nothing else in the kernels depends on the instruction set.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <utility>

#include "cpu/kernels.h"

#define PACE_INLINE __attribute__((always_inline)) inline
#define PACE_STAGE __attribute__((noinline))  // compiled once, however many kernels use it
#define PACE_EACH_UNROLLED(i, N) _Pragma("GCC unroll 16") for (int i = 0; i < (N); ++i)

namespace pace::cpu {
namespace {

// kTreeVectors and kColumnVectors: up to how many vectors of pieces permuting beats loading.
#if defined(__AVX512F__)
constexpr char kIsaName[] = "avx512";
constexpr int kVectorBytes = 64, kTreeVectors = 32, kColumnVectors = 4;
#elif defined(__AVX2__)
constexpr char kIsaName[] = "avx2";
constexpr int kVectorBytes = 32, kTreeVectors = 8, kColumnVectors = 2;
#elif defined(__ARM_NEON)
constexpr char kIsaName[] = "neon";
constexpr int kVectorBytes = 16, kTreeVectors = 4, kColumnVectors = 2;
#else
constexpr char kIsaName[] = "baseline";
constexpr int kVectorBytes = 16, kTreeVectors = 0, kColumnVectors = 0;
#endif

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
using Vector = typename VectorOf<T, kLanes<T>>::Type;
template <class T>
using Indices = Vector<typename Ieee<T>::Int>;
template <class T>
using Batch = T[kBatch];

template <int N = kBatch, class T>
PACE_INLINE auto& batch_at(T* values) {
  return *reinterpret_cast<T(*)[N]>(values);
}

template <class V>
PACE_INLINE V load_as(const void* source) {
  return read<V>(static_cast<const char*>(source));
}

template <class V>
PACE_INLINE void store_as(void* target, V value) {
  write(static_cast<char*>(target), value);
}

template <class T>
PACE_INLINE Indices<T> load_indices(const int* source) {
  using Ints = typename VectorOf<int, kLanes<T>>::Type;
  return __builtin_convertvector(load_as<Ints>(source), Indices<T>);
}

template <class T>
PACE_INLINE void store_indices(int* target, Indices<T> indices) {
  using Ints = typename VectorOf<int, kLanes<T>>::Type;
  store_as(target, __builtin_convertvector(indices, Ints));
}

// The lanes that the indices name, modulo their number.
template <class T>
PACE_INLINE Vector<T> permute(Vector<T> values, Indices<T> at) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_permutexvar_ps(0xffff, __m512i(at), values);
  if constexpr (sizeof(T) == 8) return _mm512_maskz_permutexvar_pd(0xff, __m512i(at), values);
#elif defined(__AVX2__)
  // A double is moved as two floats.
  if constexpr (sizeof(T) == 8)
    at = Indices<T>(_mm256_shuffle_epi32(__m256i(at + at), 0xa0)) | 1l << 32;
  return Vector<T>(_mm256_permutevar8x32_ps(__m256(values), __m256i(at)));
#elif !defined(__clang__)
  return __builtin_shuffle(values, at);
#else
  Vector<T> picked;
  PACE_EACH(i, kLanes<T>) picked[i] = values[at[i] & (kLanes<T> - 1)];
  return picked;
#endif
}

template <class Mask>
PACE_INLINE bool any_lane(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_epi8(__m256i(mask));
#else
  const auto halves = VectorOf<uint64_t, 2>::Type(mask);
  return halves[0] | halves[1];
#endif
}

// values[at % size], where the size is kVectors vectors, a power of two.
template <int kVectors, class T>
PACE_INLINE Vector<T> pick(const T* values, Indices<T> at) {
  constexpr int kHalf = kVectors / 2 * kLanes<T>;
#ifdef __AVX512F__
  if constexpr (kVectors == 2) {
    const auto low = load_as<Vector<T>>(values), high = load_as<Vector<T>>(values + kHalf);
    if constexpr (sizeof(T) == 4) return _mm512_permutex2var_ps(low, __m512i(at), high);
    if constexpr (sizeof(T) == 8) return _mm512_permutex2var_pd(low, __m512i(at), high);
  }
#endif
  if constexpr (kVectors == 1) {
    return permute<T>(load_as<Vector<T>>(values), at);
  } else {
    const Vector<T> low = pick<kVectors / 2>(values, at);
    const Vector<T> high = pick<kVectors / 2>(values + kHalf, at);
    return (at & kHalf) == 0 ? low : high;
  }
}

// A vector of the 16-byte words at address(0), address(1) and so on.
template <class T, class Address>
PACE_INLINE Vector<T> load_words(Address address) {
#if defined(__AVX512F__)
  __m512 words = _mm512_castps128_ps512(load_as<__m128>(address(0)));
  words = _mm512_mask_broadcast_f32x4(words, 0x00f0, load_as<__m128>(address(1)));
  words = _mm512_mask_broadcast_f32x4(words, 0x0f00, load_as<__m128>(address(2)));
  return Vector<T>(_mm512_mask_broadcast_f32x4(words, 0xf000, load_as<__m128>(address(3))));
#elif defined(__AVX2__)
  return Vector<T>(_mm256_set_m128(load_as<__m128>(address(1)), load_as<__m128>(address(0))));
#else
  return load_as<Vector<T>>(address(0));
#endif
}

// Interleaves the first (kHalf = 0) or second halves of the words of a and b.
template <class T, int kHalf, int... kLane>
PACE_INLINE Vector<T> interleave(Vector<T> a, Vector<T> b, std::integer_sequence<int, kLane...>) {
  constexpr int kSlots = Word<T>::kSlots;
  constexpr int kFrom[] = {
      (kLane / kSlots * kSlots + (kHalf * kSlots + kLane % kSlots) / 2 + kLane % 2 * kLanes<T>)...};
#ifdef __clang__
  return __builtin_shufflevector(a, b, kFrom[kLane]...);
#else
  return __builtin_shuffle(a, b, Indices<T>{kFrom[kLane]...});
#endif
}

// Transposes each square that is made of one word from every vector.
template <class T>
PACE_INLINE void transpose_words(Vector<T> (&vectors)[Word<T>::kSlots]) {
  constexpr int kHalf = Word<T>::kSlots / 2;
  constexpr std::make_integer_sequence<int, kLanes<T>> kAll;
  PACE_EACH_UNROLLED(round, kHalf) {
    Vector<T> next[2 * kHalf];
    PACE_EACH_UNROLLED(i, kHalf) {
      next[2 * i] = interleave<T, 0>(vectors[i], vectors[i + kHalf], kAll);
      next[2 * i + 1] = interleave<T, 1>(vectors[i], vectors[i + kHalf], kAll);
    }
    PACE_EACH_UNROLLED(i, 2 * kHalf) vectors[i] = next[i];
  }
}

// Gives each element e of a vector, which begins at `first`, the word at address(e).
template <class T, int N, class Address>
PACE_INLINE void words_to_slots(Address address, int first, Slots<T, N>& slots) {
  constexpr int kSlots = Word<T>::kSlots;
  Vector<T> vectors[kSlots];
  PACE_EACH_UNROLLED(s, kSlots) {
    vectors[s] = load_words<T>([&](int word) { return address(first + word * kSlots + s); });
  }
  transpose_words<T>(vectors);
  PACE_EACH_UNROLLED(s, kSlots) store_as(&slots[s][first], vectors[s]);
}

// The same for a batch.
template <class T, class Address>
PACE_INLINE void words_to_slots(Address address, Slots<T, kBatch>& slots) {
  _Pragma("GCC unroll 1") for (int first = 0; first < kBatch; first += kLanes<T>) {
    words_to_slots<T, kBatch>(address, first, slots);
  }
}

// The inverse: calls take(e, address of its word) for the elements in order.
template <class T, class Take>
PACE_INLINE void slots_to_words(const Slots<T, kBatch>& slots, Take take) {
  constexpr int kSlots = Word<T>::kSlots;
  _Pragma("GCC unroll 1") for (int first = 0; first < kBatch; first += kLanes<T>) {
    Vector<T> vectors[kSlots];
    PACE_EACH_UNROLLED(s, kSlots) vectors[s] = load_as<Vector<T>>(&slots[s][first]);
    transpose_words<T>(vectors);
    PACE_EACH_UNROLLED(i, kLanes<T>) {
      take(first + i, reinterpret_cast<const char*>(&vectors[i % kSlots]) + i / kSlots * 16);
    }
  }
}

PACE_INLINE void from_float16s(const char* source, Batch<float>& values) {
#if defined(__AVX512F__)
  for (int e = 0; e < kBatch; e += 16)
    store_as(values + e, _mm512_maskz_cvtph_ps(0xffff, load_as<__m256i>(source + 2 * e)));
#elif defined(__AVX2__)
  for (int e = 0; e < kBatch; e += 8)
    store_as(values + e, _mm256_cvtph_ps(load_as<__m128i>(source + 2 * e)));
#elif defined(__aarch64__)
  PACE_EACH(e, kBatch) values[e] = load_as<__fp16>(source + 2 * e);
#else
  PACE_EACH(e, kBatch) values[e] = from_float16(load_as<uint16_t>(source + 2 * e));
#endif
}

PACE_INLINE void to_float16s(const Batch<float>& values, char* target) {
#if defined(__AVX512F__)
  for (int e = 0; e < kBatch; e += 16)
    store_as(target + 2 * e, _mm512_maskz_cvtps_ph(0xffff, load_as<__m512>(values + e), 0));
#elif defined(__AVX2__)
  for (int e = 0; e < kBatch; e += 8)
    store_as(target + 2 * e, _mm256_cvtps_ph(load_as<__m256>(values + e), 0));
#elif defined(__aarch64__)
  PACE_EACH(e, kBatch) store_as(target + 2 * e, __fp16(values[e]));
#else
  PACE_EACH(e, kBatch) store_as(target + 2 * e, to_float16(values[e]));
#endif
}

}  // namespace
}  // namespace pace::cpu
