// Evaluation and gradients over runs of batches.
#pragma once

#include "cpu/simd/batch_table.h"
#include "cpu/simd/convert.h"

namespace pace::cpu {
namespace {

template <pace_dtype kFormat>
PACE_STAGE void evaluate_in_format(BatchTable<float> table, const Batch<float>& wide_x,
                                   Batch<float>& __restrict y) {
  table.format = kFormat;
  table.order = 0;
  alignas(kVectorBytes) Batch<float> x, t;
  alignas(kVectorBytes) Batch<int> piece;
  round_each(wide_x, kFormat, x);
  locate(table, x, piece, t);
  pace::evaluate_narrow_located<BatchTable<float>, float, kBatch>(table, x, piece, t, y);
}

PACE_INLINE void compute_narrow(const BatchTable<float>& table, const Batch<float>& x,
                                Batch<float>& y) {
  if (table.format == PACE_FLOAT16) return evaluate_in_format<PACE_FLOAT16>(table, x, y);
  evaluate_in_format<PACE_BFLOAT16>(table, x, y);
}

// Only a hardware table in a role, on float64 x, comes here.
PACE_INLINE void compute_narrow(const BatchTable<double>& table, const Batch<double>& x,
                                Batch<double>& y) {
  CpuTable<double> scalar = *table.source;
  scalar.switches = table.switches;
  PACE_EACH(e, kBatch) y[e] = evaluate_scalar(scalar, x[e]);
}

PACE_STAGE void look_up(const uint16_t* answers, const char* x, char* y) {
  _Pragma("GCC unroll 8") PACE_EACH(e, kBatch) {
    store_as(y + 2 * e, answers[load_as<uint16_t>(x + 2 * e)]);
  }
}

// The hardware's values, from the answers if the table has them.
template <class T>
PACE_STAGE void evaluate_narrow(const BatchTable<T>& table, const Batch<T>& x, Batch<T>& y) {
  if (!table.source->answers) return compute_narrow(table, x, y);
  alignas(kVectorBytes) char rounded[2 * kBatch];
  store_narrower(table.format, x, rounded);
  look_up(table.source->answers, rounded, rounded);
  load_narrower(table.format, rounded, y);
}

// Overload resolution gives the core these two in place of its own. They keep the slow arithmetic
// out of line, and spare a lookup that the answers do not need.
template <class T>
PACE_INLINE void evaluate_narrow_located(const BatchTable<T>& table, const Batch<T>& x,
                                         const Batch<int>&, const Batch<T>&, Batch<T>& y) {
  evaluate_narrow(table, x, y);
}

using pace::evaluate;
template <Infinities kInfinities = Infinities::kMatter, class T>
PACE_INLINE void evaluate(const BatchTable<T>& table, const Batch<T>& x, Batch<T>& y) {
  if (table.format != kDtypeOf<T> && table.order == 0) return evaluate_narrow(table, x, y);
  pace::evaluate<kInfinities>(table, x, y);
}

// The polynomials alone, for any table. t and y may be the same.
template <class T>
PACE_STAGE void evaluate_any_pieces(const CpuTable<T>& source, const char* t, char* y) {
  BatchTable<T> table(source);
  table.switches.mode = Mode::kExtend;
  table.format = kDtypeOf<T>;
  alignas(kVectorBytes) Batch<T> arguments, values;
  prefetch<T>(t, kAhead);
  prefetch<T>(y, kAhead);
  copy_batch<T>(t, arguments);
  evaluate(table, arguments, values);
  copy_batch<T>(values, y);
}

// Whether some y is NaN though its t is not, as it is where t is infinite.
template <class T>
PACE_INLINE bool has_new_nan(const T* t, const T* y) {
  Vector<T> sum = load_as<Vector<T>>(y);
  PACE_EACH_UNROLLED(v, kTreeGroup - 1) sum += load_as<Vector<T>>(y + (v + 1) * kLanes<T>);
  if (__builtin_expect(!any_lane(sum != sum), 1)) return false;
  Indices<T> found{};
  PACE_EACH_UNROLLED(v, kTreeGroup) {
    const auto ts = load_as<Vector<T>>(t + v * kLanes<T>),
               ys = load_as<Vector<T>>(y + v * kLanes<T>);
    found = ys != ys ? found | (ts == ts) : found;
  }
  return any_lane(found);
}

template <class T>
PACE_STAGE void redo_group(const CpuTable<T>& table, const char* t, char* y) {
  alignas(kVectorBytes) Batch<T> values = {};
  memcpy(values, t, kGroup<T> * sizeof(T));
  evaluate_any_pieces(table, reinterpret_cast<char*>(values), reinterpret_cast<char*>(values));
  memcpy(y, values, kGroup<T> * sizeof(T));
}

// Stores the values of a group whose infinities were ignored, unless they turn out to matter.
template <class T>
PACE_INLINE void store_group(const CpuTable<T>& table, const char* x, const T* t, const T* values,
                             char* y) {
  has_new_nan(t, values) ? redo_group(table, x, y) : copy_batch<T, kGroup<T>>(values, y);
}

// Returns the bytes done.
template <class T, class Table>
PACE_STAGE int64_t evaluate_small_pieces(Table table, const CpuTable<T>& source, const char* t,
                                         int64_t bytes, char* y) {
  table.switches.mode = Mode::kExtend;
  table.switches.arithmetic = PACE_ARITHMETIC_WIDE;
  constexpr int N = Table::kCount, kBytes = N * sizeof(T);
  int64_t at = 0;
  for (; at + kBytes <= bytes; at += kBytes) {
    T arguments[N], values[N];
    copy_batch<T, N>(t + at, arguments);
    evaluate<Infinities::kIgnored>(table, arguments, values);
    PACE_EACH_UNROLLED(group, N / kGroup<T>) {
      const int e = group * kGroup<T>;
      store_group(source, t + at + e * sizeof(T), arguments + e, values + e,
                  y + at + e * sizeof(T));
    }
  }
  return at;
}

template <class T>
PACE_STAGE void evaluate_large_pieces(const CpuTable<T>& source, const char* x, char* y) {
  const LargeTable<T> table(source);
  constexpr int N = table.kFound, G = kGroup<T>;
  alignas(kVectorBytes) T arguments[N], t[N];
  alignas(kVectorBytes) int piece[N];
  copy_batch<T, N>(x, arguments);
  locate(table, arguments, piece, t);
  PACE_EACH(e, N) piece[e] *= source.piece_bytes;
  _Pragma("GCC unroll 1") for (int e = 0; e < N; e += G) {
    T values[G];
    prefetch<T, G>(x + e * sizeof(T), kAhead);
    prefetch<T, G>(y + e * sizeof(T), kAhead);
    evaluate_located<Infinities::kIgnored>(table, batch_at<G>(arguments + e),
                                           batch_at<G>(piece + e), batch_at<G>(t + e), values);
    store_group(source, x + e * sizeof(T), t + e, values, y + e * sizeof(T));
  }
}

// The polynomials alone, on whole batches of T at any alignment.
template <class T>
PACE_STAGE void evaluate_pieces(const CpuTable<T>& table, const void* arguments, int64_t count,
                                void* values) {
  const char* t = static_cast<const char*>(arguments);
  char* y = static_cast<char*>(values);
  const int64_t bytes = count * sizeof(T);
  int64_t at = 0;
  constexpr int kGroups = kVectorBytes == 64 ? 2 : 1;  // as the registers allow
  with_small_table<4, kGroups>(
      table, [&](auto small) { at = evaluate_small_pieces(small, table, t, bytes, y); });
  constexpr int kLargeBytes = LargeTable<T>::kFound * sizeof(T);
  if (kTreeVectors > 0 && table.switches.is_wide()) {
    for (; at + kLargeBytes <= bytes; at += kLargeBytes)
      evaluate_large_pieces(table, t + at, y + at);
  }
  for (; at < bytes; at += sizeof(Batch<T>)) evaluate_any_pieces(table, t + at, y + at);
}

template <class T>
PACE_STAGE void round_batch(pace_dtype format, Batch<T>& x) {
  alignas(kVectorBytes) char rounded[sizeof x];
  store_narrower(format, x, rounded);
  load_narrower(format, rounded, x);
}

// y = table(x), where a derivative's x has been rounded to the table's format. Each step takes all
// the batches in turn, which lets them overlap in the CPU.
template <class T>
PACE_STAGE void evaluate_batches(const CpuTable<T>& source, const T* __restrict x, int count,
                                 T* __restrict y) {
  const BatchTable<T> table(source);
  if (table.format != kDtypeOf<T> && table.order == 0) {
    for (int first = 0; first < count; first += kBatch) {
      evaluate_narrow(table, batch_at(x + first), batch_at(y + first));
    }
    return;
  }
  if (table.switches.mode == Mode::kExtend) return evaluate_pieces(source, x, count, y);
  for (int first = 0; first < count; first += kBatch) {
    map_arguments(table.switches.mode, *table.bounds, batch_at(x + first), batch_at(y + first));
  }
  evaluate_pieces(source, y, count, y);
  for (int first = 0; first < count; first += kBatch) {
    finish(table, batch_at(x + first), batch_at(y + first));
  }
}

// The gate, on values that have been rounded to a 16-bit dtype already.
PACE_STAGE void gate_rounded(pace_dtype dtype, const char* rounded, const char* gate, char* out) {
  alignas(kVectorBytes) Batch<float> y, factor;
  load_narrower(dtype, rounded, y);
  load_narrower(dtype, gate, factor);
  apply_gate(PACE_FLOAT32, 0, factor, y);
  store_narrower(dtype, y, out);
}

template <class T>
PACE_INLINE void gate_and_store(const Run& run, int order, int64_t at, Batch<T>& y) {
  const pace_dtype dtype = run.dtype;
  if (run.gate && size_of(dtype) == 2 && order == 0) {
    alignas(kVectorBytes) char rounded[2 * kBatch];
    store_narrower(dtype, y, rounded);
    return gate_rounded(dtype, rounded, run.gate + at, run.out + at);
  }
  if (run.grad) {
    alignas(kVectorBytes) Batch<T> gate, grad;
    load_batch(dtype, run.gate + at, gate);
    load_batch(dtype, run.grad + at, grad);
    apply_gate_backward(gate, grad, y);
  } else if (run.gate) {
    alignas(kVectorBytes) Batch<T> gate;
    prefetch<T>(run.gate + at, kAhead);
    load_batch(dtype, run.gate + at, gate);
    apply_gate(dtype == PACE_FLOAT32 ? PACE_FLOAT32 : kDtypeOf<T>, order, gate, y);
  }
  prefetch<T>(run.out + at, kAhead);
  store_batch(dtype, y, run.out + at);
}

void look_up_run(const uint16_t* answers, const Run& run) {
  for (int64_t at = 0; at < 2 * run.count; at += 2 * kBatch) {
    alignas(kVectorBytes) char rounded[2 * kBatch];
    look_up(answers, run.x + at, run.gate ? rounded : run.out + at);
    if (run.gate) gate_rounded(run.dtype, rounded, run.gate + at, run.out + at);
  }
}

template <class T>
void evaluate_run(const CpuTable<T>& table, const Run& run) {
  if (table.answers && size_of(run.dtype) == 2) return look_up_run(table.answers, run);
  const int64_t padded = round_up<int64_t>(run.count, kBatch);
  const bool narrow = table.format != kDtypeOf<T>;
  if (run.dtype == kDtypeOf<T> && !narrow && table.switches.mode == Mode::kExtend && !run.gate) {
    return evaluate_pieces(table, run.x, padded, run.out);
  }
  constexpr int kChunk = 1024 / sizeof(T);
  const int size = size_of(run.dtype);
  for (int64_t first = 0; first < padded; first += kChunk) {
    const int count = int(smaller<int64_t>(kChunk, padded - first));
    alignas(kVectorBytes) T x[kChunk], y[kChunk];
    for (int e = 0; e < count; e += kBatch) {
      prefetch<T>(run.x + (first + e) * size, kAhead);
      load_batch(run.dtype, run.x + (first + e) * size, batch_at(x + e));
      if (narrow && table.order > 0 && table.format != run.dtype)
        round_batch(table.format, batch_at(x + e));
    }
    evaluate_batches(table, x, count, y);
    for (int e = 0; e < count; e += kBatch) {
      gate_and_store(run, table.order, (first + e) * size, batch_at(y + e));
    }
  }
}

template <class T>
PACE_STAGE void add_terms(const Slots<T, kBatch>& terms, const Batch<uint32_t>& offset,
                          double* sums) {
  using Terms = typename VectorOf<T, Word<T>::kSlots>::Type;
  using Totals = typename VectorOf<double, Word<T>::kSlots>::Type;
  slots_to_words<T>(terms, [&](int e, const char* word) {
    Totals totals;
    memcpy(&totals, sums + offset[e], sizeof totals);
    totals += __builtin_convertvector(load_as<Terms>(word), Totals);
    memcpy(sums + offset[e], &totals, sizeof totals);
  });
}

// The sums are laid out by piece, then copy, then word. The padding of the last batch goes to the
// piece before the first.
template <class T>
void differentiate_run(const CpuTable<T>& slope, const Run& run, Sums sums) {
  const BatchTable<T> table(slope);
  const int size = size_of(run.dtype), stride = SumsLayout<T>::under(table).sums_per_piece();
  for (int64_t first = 0; first < run.count; first += kBatch) {
    const int count = int(smaller<int64_t>(kBatch, run.count - first));
    alignas(kVectorBytes) Batch<T> x, g, grad_x;
    prefetch<T>(run.x + first * size, kAhead);
    prefetch<T>(run.gate + first * size, kAhead);
    if (run.out) prefetch<T>(run.out + first * size, kAhead);
    load_batch(run.dtype, run.x + first * size, x);
    load_batch(run.dtype, run.gate + first * size, g);
    const auto add = [&](int index, const Batch<int>& piece, const Slots<T, kBatch>& terms) {
      Batch<uint32_t> offset;
      PACE_EACH(e, kBatch) {
        const int row = (piece[e] + 1) & -int(e < count);
        offset[e] = (row * sums.copies + (e & (sums.copies - 1))) * stride;
      }
      add_terms<T>(terms, offset, sums.data + index * Word<T>::kSlots - sums.copies * stride);
    };
    differentiate(table, run.out, x, g, grad_x, add);
    if (run.out) store_batch(run.dtype, grad_x, run.out + first * size);
  }
}

}  // namespace
}  // namespace pace::cpu
