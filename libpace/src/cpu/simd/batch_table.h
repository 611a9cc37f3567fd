// The Table type for batches. A small table's numbers are picked from vectors by permutes; a large
// one's are loaded element by element.
#pragma once

#include "cpu/simd/vector.h"

namespace pace::cpu {
namespace {

constexpr int kTreeGroup = 4;  // vectors that descend together, to hide each step's latency
template <class T>
constexpr int kGroup = kTreeGroup * kLanes<T>;

template <class T, int kVectors>
struct Descent {
  Indices<T> node[kVectors];
  Vector<T> last_passed[kVectors];
};

// Takes each node down from the level that has kNodes nodes, in a tree of at most kMostLeaves.
template <int kNodes, int kMostLeaves, class T, int kVectors>
PACE_INLINE void descend(const T* tree, int leaves, const T* key, Descent<T, kVectors>& descent) {
  if constexpr (kNodes < kMostLeaves) {
    if (kNodes == leaves) return;
    const T* level = tree + level_start(kNodes);
    PACE_EACH_UNROLLED(v, kVectors) {
      Indices<T>& node = descent.node[v];
      const Vector<T> threshold =
          kNodes == 1 ? *level - Vector<T>{} : pick<larger(kNodes / kLanes<T>, 1)>(level, node);
      const auto passed = threshold <= load_as<Vector<T>>(key + v * kLanes<T>);
      constexpr bool kHasMasks = kVectorBytes == 64;
      node = kHasMasks ? (passed ? node + kNodes : node) : node + (passed & kNodes);
      descent.last_passed[v] = passed ? threshold : descent.last_passed[v];
    }
    descend<2 * kNodes, kMostLeaves>(tree, leaves, key, descent);
  }
}

// Finds the pieces of a group of keys, and says whether a key equals a threshold.
template <int kMostLeaves, int kVectors, class T>
PACE_INLINE bool search_tree(const T* tree, int leaves, const T* key, int* piece) {
  Descent<T, kVectors> descent;
  PACE_EACH_UNROLLED(v, kVectors) {
    descent.node[v] = Indices<T>{};
    descent.last_passed[v] = kNan<T> - Vector<T>{};
  }
  descend<1, kMostLeaves>(tree, leaves, key, descent);
  Indices<T> tied{};
  PACE_EACH_UNROLLED(v, kVectors) {
    store_indices<T>(piece + v * kLanes<T>, descent.node[v]);
    tied |= descent.last_passed[v] == load_as<Vector<T>>(key + v * kLanes<T>);
  }
  return any_lane(tied);
}

constexpr int kMostInTree = kTreeVectors * kLanes<float>;

// The vectors that descend a deep tree together: as many as N keys and the registers allow.
template <int N>
constexpr int kDeepGroup = smaller(N / kLanes<float>, kVectorBytes == 64 ? 8 : kTreeGroup);

template <int N>
PACE_STAGE void find_in_tree(const CpuTable<float>& table, const float (&key)[N], int (&piece)[N]) {
  _Pragma("GCC unroll 1") for (int first = 0; first < N; first += kDeepGroup<N> * kLanes<float>) {
    search_tree<kMostInTree, kDeepGroup<N>>(table.tree, table.leaves, key + first, piece + first);
  }
}

// Floats take half the vectors. Only a key that then equals a threshold can have gone too far.
template <int N>
PACE_STAGE void find_in_tree(const CpuTable<double>& table, const double (&key)[N],
                             int (&piece)[N]) {
  alignas(kVectorBytes) float rough[N];
  PACE_EACH(e, N) rough[e] = table.roughen(key[e]);
  bool tied = false;
  _Pragma("GCC unroll 1") for (int first = 0; first < N; first += kDeepGroup<N> * kLanes<float>) {
    tied |= search_tree<kMostInTree, kDeepGroup<N>>(table.rough_tree, table.leaves, rough + first,
                                                    piece + first);
  }
  _Pragma("GCC unroll 1") for (int e = 0; tied && e < N; ++e) {
    if (piece[e] == 0 || table.tree[node_before(piece[e])] <= key[e]) continue;
    int exact[1];
    table.find({key[e]}, exact);
    piece[e] = exact[0];
  }
}

template <class T>
PACE_STAGE void find_in_buckets(const CpuTable<T>& table, const Batch<T>& key,
                                Batch<int>& __restrict piece) {
  table.IndexedTable<T>::find(key, piece);
}

// Reads kCount neighbouring columns, whose length is at most kVectors vectors.
template <int kVectors = 1, int kCount, class T>
PACE_INLINE void pick_columns(const CpuTable<T>& table, int first_column, const Batch<int>& piece,
                              Batch<T> (&values)[kCount]) {
  if constexpr (kVectors <= kColumnVectors) {
    constexpr int length = larger(kVectors * kLanes<T>, kShortestColumn);
    if (table.leaves > kVectors * kLanes<T>) {
      return pick_columns<2 * kVectors>(table, first_column, piece, values);
    }
    const T* __restrict columns = table.columns + first_column * length;
    _Pragma("GCC unroll 1") for (int first = 0; first < kBatch; first += kLanes<T>) {
      const Indices<T> at = load_indices<T>(piece + first);
      PACE_EACH_UNROLLED(c, kCount) {
        store_as(&values[c][first], pick<kVectors>(columns + c * length, at));
      }
    }
  }
}

template <class T>
PACE_STAGE void subtract_origins_of(const CpuTable<T>& table, const Batch<int>& piece,
                                    Batch<T>& __restrict t) {
  if (kColumnVectors == 0 || !table.columns) return table.subtract_origins(piece, t);
  Batch<T> origins[1];
  pick_columns(table, 0, piece, origins);
  PACE_EACH(e, kBatch) t[e] -= origins[0][e];
}

template <class T>
PACE_STAGE void fetch_slots(const CpuTable<T>& table, const Batch<int>& piece, int index,
                            Slots<T, kBatch>& __restrict slots) {
  if (table.columns) return pick_columns(table, 1 + index * Word<T>::kSlots, piece, slots);
  const char* words = table.words + index * table.word_bytes;
  const uint32_t stride = table.piece_bytes;
  Batch<uint32_t> offset;
  PACE_EACH(e, kBatch) offset[e] = piece[e] * stride;
  words_to_slots<T>([&](int e) { return words + offset[e]; }, slots);
}

template <class T>
struct BatchTable {
  static constexpr bool kMayBeNarrow = true;
  const CpuTable<T>* source;
  int degree, order;
  Switches switches;
  const Bounds<T>* bounds;
  pace_dtype format;

  PACE_INLINE explicit BatchTable(const CpuTable<T>& table)
      : source(&table),
        degree(table.degree),
        order(table.order),
        switches(table.switches),
        bounds(table.bounds),
        format(table.format) {}

  PACE_INLINE void find(const Batch<T>& key, Batch<int>& piece) const {
    source->tree ? find_in_tree(*source, key, piece) : find_in_buckets(*source, key, piece);
  }

  PACE_INLINE void subtract_origins(const Batch<int>& piece, Batch<T>& t) const {
    subtract_origins_of(*source, piece, t);
  }

  PACE_INLINE void fetch(const Batch<int>& piece, int index, Slots<T, kBatch>& slots) const {
    fetch_slots(*source, piece, index, slots);
  }

  PACE_INLINE void fetch(const int (&piece)[1], int index, Slots<T, 1>& slots) const {
    source->fetch(piece, index, slots);
  }
};

// A table of any size, with no rules. It finds the pieces of two batches at once, and fetches for a
// group at a time, into registers. There a piece goes by the offset of its words.
template <class T>
struct LargeTable : BatchTable<T> {
  static constexpr int kFound = 2 * kBatch;
  const char* words;

  PACE_INLINE explicit LargeTable(const CpuTable<T>& table)
      : BatchTable<T>(table), words(table.words) {
    this->switches.mode = Mode::kExtend;
    this->switches.arithmetic = PACE_ARITHMETIC_WIDE;
  }

  PACE_INLINE void find(const T (&key)[kFound], int (&piece)[kFound]) const {
    if (this->source->tree) return find_in_tree(*this->source, key, piece);
    for (int e = 0; e < kFound; e += kBatch)
      find_in_buckets(*this->source, batch_at(key + e), batch_at(piece + e));
  }

  PACE_INLINE void subtract_origins(const int (&piece)[kFound], T (&t)[kFound]) const {
    for (int e = 0; e < kFound; e += kBatch)
      subtract_origins_of(*this->source, batch_at(piece + e), batch_at(t + e));
  }

  PACE_INLINE void fetch(const int (&offsets)[kGroup<T>], int index,
                         Slots<T, kGroup<T>>& slots) const {
    const char* column = words + index * sizeof(Word<T>);
    const int* offset = offsets;
    asm volatile("" : "+r"(offset));  // or all are loaded before the first word, and then spilled
    PACE_EACH_UNROLLED(v, kTreeGroup) {
      words_to_slots<T, kGroup<T>>([&](int e) { return column + uint32_t(offset[e]); },
                                   v * kLanes<T>, slots);
    }
  }
};

// A table of at most kVectors vectors of pieces, with no rules, for kGroups groups of elements.
// With so much known, the compiler keeps the whole evaluation in registers.
template <class T, int kVectors, int kGroups>
struct SmallTable {
  static constexpr bool kMayBeNarrow = false;
  static constexpr int kLength = larger(kVectors * kLanes<T>, kShortestColumn);
  static constexpr int kCount = kGroups * kGroup<T>;
  using Group = T[kCount];
  using Pieces = int[kCount];
  int degree, order;
  Switches switches;
  const Bounds<T>* bounds;
  int leaves;
  const T *tree, *columns;

  PACE_INLINE explicit SmallTable(const CpuTable<T>& table)
      : degree(table.degree),
        order(table.order),
        switches{Mode::kExtend, table.switches.has_origins, PACE_ARITHMETIC_WIDE},
        bounds(table.bounds),
        leaves(kVectors == 1 ? table.leaves : kVectors * kLanes<T>),
        tree(table.tree),
        columns(table.columns) {}

  PACE_INLINE void find(const Group& key, Pieces& piece) const {
    search_tree<kVectors * kLanes<T>, kGroups * kTreeGroup>(tree, leaves, key, piece);
  }

  PACE_INLINE void read_column(int column, const Pieces& piece, Group& values) const {
    PACE_EACH_UNROLLED(v, kGroups * kTreeGroup) {
      const Indices<T> at = load_indices<T>(piece + v * kLanes<T>);
      store_as(values + v * kLanes<T>, pick<kVectors>(columns + column * kLength, at));
    }
  }

  PACE_INLINE void subtract_origins(const Pieces& piece, Group& t) const {
    Group origins;
    read_column(0, piece, origins);
    PACE_EACH(e, kCount) t[e] -= origins[e];
  }

  PACE_INLINE void fetch(const Pieces& piece, int index, Slots<T, kCount>& slots) const {
    PACE_EACH_UNROLLED(s, Word<T>::kSlots) {
      read_column(1 + index * Word<T>::kSlots + s, piece, slots[s]);
    }
  }
};

// Calls visit(a SmallTable) if one of at most kMost vectors suits this table, and says if it did.
template <int kMost, int kGroups, int kVectors = 1, class T, class Visit>
PACE_INLINE bool with_small_table(const CpuTable<T>& table, Visit visit) {
  if constexpr (kVectors <= smaller(kMost, kColumnVectors)) {
    if (!table.columns || !table.switches.is_wide()) return false;
    if (table.leaves > kVectors * kLanes<T>)
      return with_small_table<kMost, kGroups, 2 * kVectors>(table, visit);
    visit(SmallTable<T, kVectors, kGroups>(table));
    return true;
  }
  return false;
}

}  // namespace
}  // namespace pace::cpu
