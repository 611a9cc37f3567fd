// The CPU back end's parts.
#pragma once

#include "backend.h"
#include "cpu/buffer.h"
#include "cpu/kernels.h"

namespace pace::cpu {

void evaluate(const pace_table& table, const Geometry& geometry, bool linear_scan);
void differentiate(const pace_table& slope, const Geometry& geometry,
                   const CoeffArray& grad_coeffs);
void softmax(const pace_table& exp, const pace_table& reciprocal, const Geometry& geometry,
             const Line& line);
void normalize(const pace_table& rsqrt, const Norm& norm, const Geometry& geometry,
               const Line& line);
void evaluate_backward(const pace_table& table, const Geometry& geometry);
void softmax_backward(const pace_table& exp, const pace_table& reciprocal, const Geometry& geometry,
                      const Line& line);
void normalize_backward(const pace_table& rsqrt, const Norm& norm, const NormGradients& results,
                        const Geometry& geometry, const Line& line);

// The scalar path: one element at a time, straight from the caller's table.
void evaluate_unprepared(const pace_table& table, const Geometry& geometry, bool linear_scan);

const InstructionSet& chosen_set();

template <class T>
const Kernels<T>& kernels() {
  if constexpr (sizeof(T) == 4) return chosen_set().for_float;
  if constexpr (sizeof(T) == 8) return chosen_set().for_double;
}

// A table made ready for one call: its own plan or a new one, its derivative's words, and the
// layouts that pay for themselves on `count` elements.
template <class T>
class ReadyTable {
 public:
  ReadyTable(const pace_table& table, pace_dtype x_dtype, int64_t count);

  const CpuTable<T>& table() const { return table_; }

  // What the table calls a piece. The numbers are below numbers_used().
  int number_of(int piece) const;
  int numbers_used() const { return table_.tree ? table_.leaves : plan_.layout.pieces; }

  // Evaluates all kAnswerCount values of a 16-bit dtype.
  void write_answers(pace_dtype x_dtype, uint16_t* answers) const;

  // Makes the table read its values from a list of answers: the plan's, or a new one if it pays.
  // The list is for x's dtype if that has 16 bits, else for the table's format if that has.
  void use_answers(const pace_table& table, pace_dtype x_dtype, int64_t count);

 private:
  PlanRef<T> plan_for(const pace_table& table, pace_dtype x_dtype);
  void plant_tree();
  void copy_words();
  void write_columns();

  Buffer<char> own_plan_;
  Buffer<uint16_t> own_answers_;
  Buffer<float> rough_tree_;
  Buffer<Word<T>> words_;
  Buffer<T> tree_, origins_, columns_;
  PlanRef<T> plan_;
  CpuTable<T> table_;
};

}  // namespace pace::cpu
