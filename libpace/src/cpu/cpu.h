// The CPU back end's parts.
#pragma once

#include <vector>

#include "backend.h"
#include "core/plan.h"

namespace pace::cpu {

void evaluate(const pace_table& table, const Geometry& geometry, bool linear_scan);
void differentiate(const pace_table& slope, const Geometry& geometry,
                   const CoeffArray& grad_coeffs);
void softmax(const pace_table& exp, const pace_table& reciprocal, const Geometry& geometry,
             const Line& line);
void normalize(const pace_table& rsqrt, const Norm& norm, const Geometry& geometry,
               const Line& line);

// A table made ready for one call: its own plan or a new one, and its derivative's words.
template <class T>
class ReadyTable {
 public:
  ReadyTable(const pace_table& table, pace_dtype x_dtype);
  ReadyTable(const ReadyTable&) = delete;

  const PlanRef<T>& plan() const { return plan_; }

  ArrangedTable<T> arranged() const {
    return {IndexedTable<T>(plan_.bytes, plan_.layout, plan_.order),
            plan_.order ? derivative_.data() : plan_.stored_words(), plan_.words_per_piece(), 1};
  }

 private:
  PlanRef<T> plan_;
  std::vector<Word<T>> own_plan_, derivative_;
};

}  // namespace pace::cpu
