// Moves batches between contiguous memory of any dtype and the arithmetic type.
#pragma once

#include "cpu/simd/vector.h"

namespace pace::cpu {
namespace {

constexpr int kAhead = 2048;  // bytes: how far a stream is read ahead

// Asks early for a batch's memory, as waiting for it would stall every stage. Any address will do.
template <class T, int kCount = kBatch>
PACE_INLINE void prefetch(const void* batch, int64_t offset) {
  PACE_EACH_UNROLLED(line, int(kCount * sizeof(T) / 64)) {
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(batch) + offset + 64 * line));
  }
}

template <class T, int kCount = kBatch>
PACE_INLINE void copy_batch(const void* source, void* target) {
  PACE_EACH_UNROLLED(v, kCount / kLanes<T>) {
    store_as(static_cast<char*>(target) + v * kVectorBytes,
             load_as<Vector<T>>(static_cast<const char*>(source) + v * kVectorBytes));
  }
}

template <class T>
PACE_INLINE void load_batch(pace_dtype dtype, const char* source, Batch<T>& values);
template <class T>
PACE_INLINE void store_batch(pace_dtype dtype, const Batch<T>& values, char* target);

PACE_STAGE void load_narrower(pace_dtype dtype, const char* __restrict source,
                              Batch<float>& values) {
  if (dtype == PACE_FLOAT16) return from_float16s(source, values);
  PACE_EACH(e, kBatch) values[e] = from_bfloat16(load_as<uint16_t>(source + 2 * e));
}

PACE_STAGE void load_narrower(pace_dtype dtype, const char* source, Batch<double>& values) {
  Batch<float> floats;
  load_batch(dtype, source, floats);
  PACE_EACH(e, kBatch) values[e] = floats[e];
}

PACE_STAGE void store_narrower(pace_dtype dtype, const Batch<float>& values,
                               char* __restrict target) {
  if (dtype == PACE_FLOAT16) return to_float16s(values, target);
  PACE_EACH(e, kBatch) store_as(target + 2 * e, to_bfloat16(values[e]));
}

PACE_STAGE void store_narrower(pace_dtype dtype, const Batch<double>& values, char* target) {
  Batch<float> floats;
  if (dtype == PACE_FLOAT32) {
    PACE_EACH(e, kBatch) floats[e] = float(values[e]);
  } else {
    PACE_EACH(e, kBatch) floats[e] = toward_16_bits(values[e]);
  }
  store_batch(dtype, floats, target);
}

// The dtype is no wider than T.
template <class T>
PACE_INLINE void load_batch(pace_dtype dtype, const char* source, Batch<T>& values) {
  dtype == kDtypeOf<T> ? copy_batch<T>(source, values) : load_narrower(dtype, source, values);
}

template <class T>
PACE_INLINE void store_batch(pace_dtype dtype, const Batch<T>& values, char* target) {
  dtype == kDtypeOf<T> ? copy_batch<T>(values, target) : store_narrower(dtype, values, target);
}

template <class T>
void widen(pace_dtype dtype, const char* source, int64_t count, T* values) {
  const int size = size_of(dtype);
  for (; count >= kBatch; count -= kBatch, source += kBatch * size, values += kBatch) {
    load_batch(dtype, source, batch_at(values));
  }
  if (count == 0) return;
  if (dtype == kDtypeOf<T>) {
    PACE_EACH_UNROLLED(v, kBatch / kLanes<T>) store_as(values + v * kLanes<T>, Vector<T>{});
    return void(memcpy(values, source, count * size));
  }
  char padded[sizeof(Batch<T>)] = {};
  memcpy(padded, source, count * size);
  load_batch(dtype, padded, batch_at(values));
}

template <class T>
void narrow(pace_dtype dtype, const T* values, int64_t count, char* target) {
  const int size = size_of(dtype);
  for (; count >= kBatch; count -= kBatch, target += kBatch * size, values += kBatch) {
    store_batch(dtype, batch_at(values), target);
  }
  if (count == 0) return;
  if (dtype == kDtypeOf<T>) return void(memmove(target, values, count * size));
  char padded[sizeof(Batch<T>)];
  store_batch(dtype, batch_at(values), padded);
  memcpy(target, padded, count * size);
}

}  // namespace
}  // namespace pace::cpu
