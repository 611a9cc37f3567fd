#include "core/prepare.h"

#include "cpu/cpu.h"

namespace pace::cpu {
namespace {

struct OneThread {
  template <class Step>
  void each(int count, Step step) const {
    for (int i = 0; i < count; ++i) step(i);
  }
};

// Reverses the bits that numbers below `limit`, a power of two, have.
int reverse_bits(int number, int limit) {
  int reversed = 0;
  for (; limit > 1; limit /= 2, number /= 2) reversed = 2 * reversed + number % 2;
  return reversed;
}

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

// A piece in powers of exp's reduced argument itself, which is too small for that to cost accuracy.
Word<float> about_zero(const Word<float>& word, double origin) {
  double c[] = {word.slot[0], word.slot[1], word.slot[2], word.slot[3]};
  PACE_EACH(pass, 3) { PACE_EACH(k, 3 - pass) c[k + 1] = fused(-origin, c[k], c[k + 1]); }
  return {{float(c[0]), float(c[1]), float(c[2]), float(c[3])}};
}

// Adds the exp grid to a plan that has been written.
void write_exp_grid(const pace_table& table, char* plan) {
  const PlannedTable<float> source(PlanRef<float>::of(table, plan));
  const PlanLayout& layout = source.plan.layout;
  const ExpGrid grid = layout.exp_grid;
  auto* header = reinterpret_cast<ExpGrid::Header*>(plan + layout.exp_grid_offset);
  auto* thresholds = reinterpret_cast<float*>(header + 1);
  auto* words = reinterpret_cast<Word<float>*>(thresholds + grid.buckets);
  const int last = layout.pieces - 1;
  const auto before = [&](int bucket) {
    return count_leading(last, [&](int i) {
      return grid.map()(clamp(source.thresholds[i], -grid.kReach, grid.kReach)) < 4 * bucket;
    });
  };
  PACE_EACH(bucket, grid.buckets) header->crowded |= before(bucket + 1) > before(bucket) + 1;
  // A threshold of a later bucket is above all of this one's arguments, as is the closing NaN.
  PACE_EACH(bucket, grid.buckets) {
    thresholds[bucket] =
        source.thresholds[header->crowded ? smaller(bucket, last) : before(bucket)];
  }
  PACE_EACH(side, 2 * grid.buckets) {
    const int piece = smaller(header->crowded ? side : before(side / 2) + side % 2, last);
    words[side] = about_zero(source.plan.stored_words()[piece], source.origins[piece]);
  }
}

}  // namespace

void prepare(const pace_table& table, pace_dtype x_dtype, char* plan) {
  const size_t bytes = plan_bytes(table, x_dtype);
  memset(plan, 0, bytes);
  with_arithmetic(table.coeffs_dtype, x_dtype, [&](auto zero) {
    using T = decltype(zero);
    write_plan<T>(table, x_dtype, plan);
    if (ExpGrid::of<T>(table).buckets) write_exp_grid(table, plan);
    if (!has_answers(table, x_dtype)) return;
    pace_table planned = table;
    planned.plan = plan;
    planned.derivative = 0;
    ReadyTable<T>(planned, x_dtype, kAnswerCount)
        .write_answers(x_dtype, reinterpret_cast<uint16_t*>(plan + bytes - kAnswerBytes));
  });
}

template <class T>
PlanRef<T> ReadyTable<T>::plan_for(const pace_table& table, pace_dtype x_dtype) {
  PlanRef<T> plan = PlanRef<T>::of(table, table.plan);
  if (table.plan) return plan;
  own_plan_ = Buffer<char>(plan.layout.answers_offset);
  write_plan<T>(table, x_dtype, own_plan_.data());
  plan.bytes = own_plan_.data();
  return plan;
}

template <class T>
int ReadyTable<T>::number_of(int piece) const {
  return table_.tree ? reverse_bits(piece, table_.leaves) : piece;
}

template <class T>
void ReadyTable<T>::plant_tree() {
  const int leaves = table_.leaves;
  tree_ = Buffer<T>(level_start(leaves));
  origins_ = Buffer<T>(leaves);
  table_.tree = tree_.data();
  for (int piece = 0; piece < leaves; ++piece) {
    const int leaf = number_of(piece);
    if (piece < plan_.layout.pieces) origins_.data()[leaf] = table_.origins[piece];
    if (piece > 0) tree_.data()[node_before(leaf)] = table_.thresholds[piece - 1];
  }
  table_.origins = origins_.data();
  if (sizeof(T) == 4 || leaves == 1) return;
  rough_tree_ = Buffer<float>(level_start(leaves));
  table_.rough_tree = rough_tree_.data();
  table_.centre = clamp(T(0), table_.thresholds[0], table_.thresholds[plan_.layout.pieces - 2]);
  PACE_EACH(i, level_start(leaves)) rough_tree_.data()[i] = table_.roughen(table_.tree[i]);
}

template <class T>
void ReadyTable<T>::copy_words() {
  const int words = plan_.words_per_piece();
  words_ = Buffer<Word<T>>(larger(numbers_used(), plan_.layout.rows()) * words);
  for (int piece = 0; piece < plan_.layout.rows(); ++piece) {
    Word<T>* row = words_.data() + number_of(piece) * words;
    PACE_EACH(index, words) row[index] = plan_.word(piece, index);
  }
  table_.words = reinterpret_cast<const char*>(words_.data());
}

template <class T>
void ReadyTable<T>::write_columns() {
  const int leaves = table_.leaves, slots = plan_.words_per_piece() * Word<T>::kSlots;
  const int length = larger(leaves, kShortestColumn);
  const T* rows = reinterpret_cast<const T*>(table_.words);
  columns_ = Buffer<T>((1 + slots) * length);
  for (int leaf = 0; leaf < leaves; ++leaf) {
    columns_.data()[leaf] = table_.origins[leaf];
    PACE_EACH(s, slots) columns_.data()[(1 + s) * length + leaf] = rows[leaf * slots + s];
  }
  table_.columns = columns_.data();
}

template <class T>
ReadyTable<T>::ReadyTable(const pace_table& table, pace_dtype x_dtype, int64_t count)
    : plan_(plan_for(table, x_dtype)),
      table_{{IndexedTable<T>(plan_.bytes, plan_.layout, plan_.order), plan_.stored_words(),
              plan_.words_per_piece(), 1},
             plan_.format,
             plan_.layout.thresholds} {
  const int leaves = table_.leaves;
  if (leaves <= kernels<T>().most_in_tree && count >= 2 * kBatch + 8 * leaves) plant_tree();
  if (table_.tree || plan_.order > 0) copy_words();
  if (table_.tree && leaves <= kernels<T>().most_in_columns) write_columns();
}

template <class T>
void ReadyTable<T>::write_answers(pace_dtype x_dtype, uint16_t* answers) const {
  for (int bits = 0; bits < kAnswerCount; ++bits) answers[bits] = uint16_t(bits);
  char* all = reinterpret_cast<char*>(answers);
  kernels<T>().evaluate(table_, {x_dtype, kAnswerCount, all, nullptr, all});
}

template <class T>
void ReadyTable<T>::use_answers(const pace_table& table, pace_dtype x_dtype, int64_t count) {
  const pace_dtype dtype = size_of(x_dtype) == 2 ? x_dtype : table_.format;
  if (size_of(dtype) != 2 || table_.order > 0) return;
  if (table.plan && table.plan_dtype == dtype) {
    table_.answers = plan_.answers();
  } else if (count >= (table_.format == dtype ? 2 : 8) * kAnswerCount) {
    own_answers_ = Buffer<uint16_t>(kAnswerCount);
    write_answers(dtype, own_answers_.data());
    table_.answers = own_answers_.data();
  }
}

template class ReadyTable<float>;
template class ReadyTable<double>;

}  // namespace pace::cpu
