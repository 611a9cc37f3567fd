#include "cpu/batch.h"
#include "cpu/cpu.h"
#include "cpu/isa.h"
#include "cpu/threads.h"
#include "table.h"

namespace pace::cpu {
namespace {

template <class T>
void differentiate_range(const ArrangedTable<T>& slope, const Elements& part, int64_t begin,
                         int64_t end, double* sums) {
  const int columns = slope.degree + 1;
  for (int64_t first = begin; first < end; first += kBatch) {
    const int count = int(smaller<int64_t>(kBatch, end - first));
    T x[kBatch], g[kBatch], grad_x[kBatch];
    load_batch(part, part.x, first, count, x);
    load_batch(part, part.gate, first, count, g);
    pace::differentiate(slope, part.out.data, x, g, grad_x,
                        [&](int k, const int* piece, const T* term) {
                          for (int e = 0; e < count; ++e) sums[piece[e] * columns + k] += term[e];
                        });
    if (part.out.data) store_batch(part, first, count, grad_x);
  }
}

// Each thread sums a fixed share in float64, so equal thread counts give equal bits.
template <class T>
void differentiate_in(const pace_table& slope, const Geometry& geometry, const CoeffArray& result) {
  const ReadyTable<T> ready(slope, geometry.dtype());
  const ArrangedTable<T> table = ready.arranged();
  const int coeffs = coeff_count(slope);
  const size_t spacing = coeffs + 16;  // keeps threads off each other's cache lines
  const int threads = smaller(thread_count(geometry.count()), PACE_MAX_COEFFS / coeffs);
  std::vector<double> sums(threads * spacing);
  geometry.for_each_part([&](const Elements& part) {
    const int shares = smaller(threads, thread_count(part.space.count));
    share_out(shares, part.space.count, [&](int share, int64_t begin, int64_t end) {
      vectorised([&] { differentiate_range(table, part, begin, end, &sums[share * spacing]); });
    });
  });
  for (int i = 0; i < coeffs; ++i) {
    double total = 0;
    for (int thread = 0; thread < threads; ++thread) total += sums[thread * spacing + i];
    store(result.address(i), result.dtype, total);
  }
}

}  // namespace

void differentiate(const pace_table& slope, const Geometry& geometry,
                   const CoeffArray& grad_coeffs) {
  with_arithmetic(slope.coeffs_dtype, geometry.dtype(), [&](auto zero) {
    differentiate_in<decltype(zero)>(slope, geometry, grad_coeffs);
  });
}

}  // namespace pace::cpu
