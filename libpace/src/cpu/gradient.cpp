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
  const int sums_per_piece = SumsLayout<T>::under(slope).sums_per_piece();
  for (int64_t first = begin; first < end; first += kBatch) {
    const int count = int(smaller<int64_t>(kBatch, end - first));
    T x[kBatch], g[kBatch], grad_x[kBatch];
    load_batch(part, part.x, first, count, x);
    load_batch(part, part.gate, first, count, g);
    pace::differentiate(slope, part.out.data, x, g, grad_x,
                        [&](int index, const int* piece, const Slots<T, kBatch>& terms) {
                          for (int e = 0; e < count; ++e) {
                            double* word =
                                sums + piece[e] * sums_per_piece + index * Word<T>::kSlots;
                            PACE_EACH(s, Word<T>::kSlots) word[s] += terms[s][e];
                          }
                        });
    if (part.out.data) store_batch(part, first, count, grad_x);
  }
}

// Each thread sums a fixed share in float64, so equal thread counts give equal bits.
template <class T>
void differentiate_in(const pace_table& slope, const Geometry& geometry, const CoeffArray& result) {
  const ReadyTable<T> ready(slope, geometry.dtype());
  const ArrangedTable<T> table = ready.arranged();
  const auto layout = SumsLayout<T>::under(table);
  const size_t spacing = slope.pieces * layout.sums_per_piece() + 16;  // apart by a cache line
  const int threads = smaller(thread_count(geometry.count()), PACE_MAX_COEFFS / coeff_count(slope));
  std::vector<double> sums(threads * spacing);
  geometry.for_each_part([&](const Elements& part) {
    const int shares = smaller(threads, thread_count(part.space.count));
    share_out(shares, part.space.count, [&](int share, int64_t begin, int64_t end) {
      vectorised([&] { differentiate_range(table, part, begin, end, &sums[share * spacing]); });
    });
  });
  const auto total = [&](int i) {
    double sum = 0;
    for (int thread = 0; thread < threads; ++thread) sum += sums[thread * spacing + i];
    return sum;
  };
  for (int piece = 0; piece < slope.pieces; ++piece) {
    for (int k = 0; k <= slope.degree; ++k) result.put(piece, k, layout.gradient(piece, k, total));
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
