// A plan: a table checked, indexed and converted to its arithmetic type, in one run of bytes.
//
//   header | bucket entries | thresholds | origins | words | exp grid | answers
//
// Everything before the words of coefficients is "the index". Only some tables have an exp grid.
// The answers are the table's values at all 65,536 x, and exist only for 16-bit x.
#pragma once

#include "core/exp_grid.h"
#include "core/raw_table.h"

namespace pace {

constexpr int kAnswerCount = 1 << 16;
constexpr int kAnswerBytes = kAnswerCount * sizeof(uint16_t);

template <class T>
struct alignas(16) PlanHeader {
  Rules<T> rules;
  BucketMap<T> map;
};

struct PlanLayout {
  int pieces, degree;
  int columns;  // 1 for a scalar table
  int buckets;
  int thresholds;  // a power of two, filled up with NaN, so that no probe needs a bounds check
  ExpGrid exp_grid;
  uint32_t thresholds_offset, origins_offset, words_offset, exp_grid_offset, answers_offset;

  // The words hold the pieces of one column after those of another.
  PACE_HD int rows() const { return pieces * columns; }
};

// Tables whose bucket entries a GPU may copy for every lane, so that there should be few of them.
template <class T>
PACE_HD bool has_lane_entries(int pieces, int degree) {
  return sizeof(T) == 4 && pieces <= 256 && Word<T>::count_for(degree) == 4;
}

template <class T>
PACE_HD PlanLayout plan_layout(const pace_table& table) {
  const int pieces = int(table.pieces);
  const auto bytes = [](int count, size_t each) { return round_up(uint32_t(count * each), 16u); };
  PlanLayout layout{};
  layout.pieces = pieces;
  layout.degree = table.degree;
  layout.columns = column_count(table);
  // More buckets save probes, but a large index crowds the coefficients out of shared memory.
  layout.buckets = larger(smaller(32 * pieces, clamp(8 * pieces, 4096, 8192)), 2 * pieces);
  // Past 16,384 pieces none of it fits there, and each probe is a trip to the L2 cache.
  if (pieces > 1 << 14) layout.buckets = larger(layout.buckets, smaller(8 * pieces, 1 << 20));
  if (has_lane_entries<T>(table.pieces, table.degree))
    layout.buckets = smaller(layout.buckets, 1408);
  layout.thresholds = 1 << bit_width(pieces - 1);
  layout.thresholds_offset = sizeof(PlanHeader<T>) + bytes(layout.buckets, sizeof(BucketEntry));
  layout.origins_offset = layout.thresholds_offset + bytes(layout.thresholds, sizeof(T));
  layout.words_offset = layout.origins_offset + bytes(pieces, sizeof(T));
  layout.exp_grid = ExpGrid::of<T>(table);
  layout.exp_grid_offset =
      layout.words_offset + bytes(layout.rows() * Word<T>::count_for(table.degree), 16);
  layout.answers_offset = layout.exp_grid_offset + layout.exp_grid.bytes();
  return layout;
}

inline bool has_answers(const pace_table& table, pace_dtype x_dtype) {
  return size_of(x_dtype) == 2 && !table.column_use;
}

inline size_t plan_bytes(const pace_table& table, pace_dtype x_dtype) {
  const size_t answers = has_answers(table, x_dtype) ? kAnswerBytes : 0;
  return answers + with_arithmetic(table.coeffs_dtype, x_dtype, [&](auto zero) {
           return plan_layout<decltype(zero)>(table).answers_offset;
         });
}

// The lookup half of a Table type, over an index anywhere in memory.
template <class T>
struct IndexedTable {
  int degree, order;
  Switches switches;
  const Bounds<T>* bounds;
  BucketMap<T> map;
  const BucketEntry* entries;
  const T* thresholds;
  const T* origins;

  PACE_HD IndexedTable(const char* index, const PlanLayout& layout, int derivative)
      : degree(layout.degree), order(derivative) {
    const auto* header = reinterpret_cast<const PlanHeader<T>*>(index);
    switches = header->rules.switches;
    bounds = &header->rules.bounds;
    map = header->map;
    entries = reinterpret_cast<const BucketEntry*>(header + 1);
    thresholds = reinterpret_cast<const T*>(index + layout.thresholds_offset);
    origins = reinterpret_cast<const T*>(index + layout.origins_offset);
  }

  template <int N>
  PACE_HD void find(const T (&key)[N], int (&piece)[N]) const {
    search_buckets(map, entries, thresholds, key, piece);
  }

  template <int N>
  PACE_HD void subtract_origins(const int (&piece)[N], T (&t)[N]) const {
    PACE_EACH(e, N) t[e] -= origins[piece[e]];
  }
};

// A plan and the derivative wanted of it.
template <class T>
struct PlanRef {
  const char* bytes;
  PlanLayout layout;
  int order;
  pace_dtype format;
  pace_role role;
  pace_arithmetic arithmetic;

  PACE_HD static PlanRef of(const pace_table& table, const void* plan) {
    return {static_cast<const char*>(plan),
            plan_layout<T>(table),
            table.derivative,
            format_of<T>(table),
            table.role,
            table.arithmetic};
  }

  PACE_HD int words_per_piece() const {
    return Word<T>::count_for(derivative_degree(layout.degree, order));
  }

  PACE_HD const Word<T>* stored_words() const {
    return reinterpret_cast<const Word<T>*>(bytes + layout.words_offset);
  }

  PACE_HD Word<T> word(int piece, int index) const {
    const Word<T>* row = stored_words() + piece * Word<T>::count_for(layout.degree);
    if (order == 0) return row[index];
    const T* coefficients = reinterpret_cast<const T*>(row) + Word<T>::padding_for(layout.degree);
    return assemble_word<T>(layout.degree, order, index, [&](int k) { return coefficients[k]; });
  }

  PACE_HD const uint16_t* answers() const {
    return reinterpret_cast<const uint16_t*>(bytes + layout.answers_offset);
  }
};

// A plan read where it lies.
template <class T>
struct PlannedTable : IndexedTable<T> {
  static constexpr bool kMayBeNarrow = true;
  PlanRef<T> plan;
  pace_dtype format;

  PACE_HD explicit PlannedTable(const PlanRef<T>& source)
      : IndexedTable<T>(source.bytes, source.layout, source.order),
        plan(source),
        format(source.format) {}

  template <int N>
  PACE_HD void fetch(const int (&piece)[N], int index, Slots<T, N>& slots) const {
    PACE_EACH(e, N) put_word<T, N>(plan.word(piece[e], index), e, slots);
  }
};

// A plan's index with a copy of the derivative's words, arranged for whoever reads them.
// On a GPU they are in shared memory.
template <class T>
struct ArrangedTable : IndexedTable<T> {
  static constexpr bool kMayBeNarrow = false;
  const char* words;
  int piece_bytes, word_bytes;  // strides

  PACE_HD ArrangedTable(const IndexedTable<T>& index, const Word<T>* first, int piece_stride,
                        int word_stride)
      : IndexedTable<T>(index),
        words(reinterpret_cast<const char*>(first)),
        piece_bytes(piece_stride * 16),
        word_bytes(word_stride * 16) {}

  template <int N>
  PACE_HD void fetch(const int (&piece)[N], int index, Slots<T, N>& slots) const {
    const char* column = kept(words + index * word_bytes);
    PACE_EACH(e, N) {
      put_word<T, N>(*reinterpret_cast<const Word<T>*>(column + piece[e] * piece_bytes), e, slots);
    }
  }
};

}  // namespace pace
