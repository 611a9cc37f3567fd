#include "core/prepare.h"

#include <numeric>

#include "cpu/cpu.h"
#include "table.h"

namespace pace::cpu {
namespace {

struct OneThread {
  template <class Step>
  void each(int count, Step step) const {
    for (int i = 0; i < count; ++i) step(i);
  }
};

// All of a plan but its answers, into zeroed memory.
template <class T>
void write_plan(const pace_table& table, pace_dtype x_dtype, char* plan) {
  const PlanLayout layout = plan_layout<T>(table);
  MapContest<T> contest;
  auto* header = reinterpret_cast<PlanHeader<T>*>(plan);
  header->rules = make_rules<T>(table, x_dtype, true);
  header->map = choose_map(table, layout.buckets, OneThread{}, contest);
  convert_table<T>(table, layout, plan, OneThread{});

  const T* thresholds = reinterpret_cast<const T*>(plan + layout.thresholds_offset);
  auto* entries = reinterpret_cast<BucketEntry*>(header + 1);
  for (int bucket = 0, end = 0; bucket < layout.buckets; ++bucket) {
    const int first = end;
    while (end < layout.pieces - 1 && header->map.bucket(thresholds[end]) <= bucket) ++end;
    entries[bucket] = entry_for(layout, first, end);
  }
}

void write_answers(pace_table table, pace_dtype x_dtype, char* plan) {
  auto* answers = reinterpret_cast<uint16_t*>(plan + plan_bytes(table, x_dtype) - kAnswerBytes);
  std::iota(answers, answers + kAnswerCount, uint16_t{0});
  const int64_t count = kAnswerCount;
  const pace_array array{answers, x_dtype, 1, &count, nullptr};
  const View all(&array, "answers"), no_gate(nullptr, "", View::kOptional);
  table.plan = plan;
  evaluate(table, Geometry(all, no_gate, all), false);
}

}  // namespace

void prepare(const pace_table& table, pace_dtype x_dtype, char* plan) {
  memset(plan, 0, plan_bytes(table, x_dtype));
  with_arithmetic(table.coeffs_dtype, x_dtype,
                  [&](auto zero) { write_plan<decltype(zero)>(table, x_dtype, plan); });
  if (size_of(x_dtype) == 2) write_answers(table, x_dtype, plan);
}

template <class T>
ReadyTable<T>::ReadyTable(const pace_table& table, pace_dtype x_dtype)
    : plan_(PlanRef<T>::of(table, table.plan)) {
  if (!table.plan) {
    own_plan_.resize(plan_.layout.answers_offset / sizeof(Word<T>));
    char* bytes = reinterpret_cast<char*>(own_plan_.data());
    write_plan<T>(table, x_dtype, bytes);
    plan_.bytes = bytes;
  }
  if (plan_.order == 0) return;
  const int words = plan_.words_per_piece();
  derivative_.resize(size_t(table.pieces) * words);
  for (size_t i = 0; i < derivative_.size(); ++i) derivative_[i] = plan_.word(i / words, i % words);
}

template class ReadyTable<float>;
template class ReadyTable<double>;

}  // namespace pace::cpu
