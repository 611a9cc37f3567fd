// The boundary between code that is compiled once, which walks the caller's arrays, and the kernels
// in simd/, which are compiled for each instruction set and see only contiguous memory.
#pragma once

#include "core/gradient.h"
#include "core/plan.h"
#include "core/row_gradients.h"

namespace pace::cpu {

// The elements that go through the core together. Sums are ordered by it, never by a vector's
// width, so that they too have the same bits in every instruction set.
constexpr int kBatch = 64;

constexpr int kShortestColumn = 16;  // fills the widest vector

// Where the level that has this many nodes starts in a tree. No two levels share a vector.
PACE_HD constexpr int level_start(int nodes) {
  return kShortestColumn * __builtin_ctz(smaller(nodes, kShortestColumn)) +
         larger(nodes - kShortestColumn, 0);
}

// Where a tree has the threshold that this leaf, not the first, begins at: its path's last right
// turn.
PACE_HD int node_before(int leaf) {
  const int nodes = 1 << (bit_width(leaf) - 1);
  return level_start(nodes) + leaf - nodes;
}

// A Table type for single elements, and all that the kernels need to make one for batches.
//
// A small table may be laid out for permuting vectors, with its thresholds in a search tree. Going
// right at level k sets bit k of the node, and the pieces are numbered as the leaves are.
template <class T>
struct CpuTable : ArrangedTable<T> {
  static constexpr bool kMayBeNarrow = true;
  pace_dtype format;
  int leaves;  // a power of two
  const T* tree = nullptr;
  const T* columns = nullptr;  // with a tree, perhaps: the origins, then the first slots, and so on
  const float* rough_tree = nullptr;  // with a tree of doubles: the same, roughened
  T centre = 0;
  const uint16_t* answers = nullptr;  // the value at every 16-bit x

  // A double as a float that keeps its order, so that twice as many keys fit a vector.
  PACE_HD float roughen(T key) const { return float(key - centre); }

  PACE_HD void find(const T (&key)[1], int (&piece)[1]) const {
    if (!tree) return ArrangedTable<T>::find(key, piece);
    piece[0] = 0;
    for (int nodes = 1; nodes < leaves; nodes *= 2) {
      piece[0] |= nodes & -int(tree[level_start(nodes) + piece[0]] <= key[0]);
    }
  }
};

double evaluate_scalar(const CpuTable<double>& table, double x);

// Whole batches of contiguous elements, at any alignment.
struct Run {
  pace_dtype dtype;
  int64_t count;  // of the elements that matter; the last batch is padded
  const char *x, *gate;
  char* out;
  const char* grad = nullptr;  // a second factor, for the gradient of a gated table
};

// A coefficient gradient's sums. Neighbouring elements add to different copies of them, so as not
// to wait for each other.
struct Sums {
  double* data;
  int copies;  // a power of two
};

// Whole batches of a table with columns. If they share x, each is a column for the same `count`
// positions, and x holds one batch. Otherwise they hold `count` elements in all.
template <class T>
struct ColumnRun {
  pace_dtype dtype;
  int count, batches;
  bool shares_x;
  const T *x, *gate;      // the gate may be null
  const int* first_rows;  // of each element's column
  T* y;
  double* sums;  // null, or those of a coefficient gradient, and then y is the gradient for x
};

// A batch of x, for some of a table's columns. The results of one x follow those of another.
template <class T>
struct ValueRun {
  const T* coeffs;  // [piece][slot of its words][column], from the first of these columns on
  int stride;       // from one slot to the next
  int count, columns;
  const T* x;
  T* y;
};

// The tables and vectors of a row operation: softmax if there is an exp, or else a norm.
template <class T>
struct RowTask {
  int64_t width;
  const CpuTable<T>* exp;    // null for a norm
  const CpuTable<T>* scale;  // the reciprocal or the rsqrt
  Norm norm;
  const T *weight, *bias;  // null, or with a batch of padding on either side
};

// A hint: where the elements that come next begin, and their size. Any address will do.
struct Upcoming {
  const char *x, *out;
  int size;
};

// Where a kernel reads a row, works on it and writes it. x and out have no padding, and either may
// be the buffer.
template <class T>
struct RowMemory {
  const T* x;
  T *buffer, *out;
  Upcoming upcoming;
};

// The lanes that a gradient's sums are dealt out to. They fill the widest vector.
constexpr int kSumLanes = 16;

// At most kBatch rows in scratch memory. Each is padded to a multiple of kSumLanes, and all of them
// together to whole batches. `grad` becomes x's gradient.
template <class T>
struct GradientRows {
  int count;
  int64_t padded;
  T *x, *grad;
  T *weights, *slopes;  // room for a softmax
};

// A panel is kBatch rows side by side, so a batch for each column. Arrays of T that a kernel writes
// have room for whole batches, unless it says otherwise.
template <class T>
struct Kernels {
  int most_in_tree, most_in_columns;  // pieces
  void (*evaluate)(const CpuTable<T>& table, const Run& run);
  void (*evaluate_in_role)(const CpuTable<T>& table, pace_role role, const Run& run);
  void (*differentiate)(const CpuTable<T>& slope, const Run& run, Sums sums);
  void (*process_columns)(const CpuTable<T>& table, const ColumnRun<T>& run);
  // It reads and writes up to a vector beyond the last column.
  void (*evaluate_values)(const CpuTable<T>& table, const ValueRun<T>& run);
  void (*widen)(pace_dtype dtype, const char* source, int64_t count, T* values);
  void (*narrow)(pace_dtype dtype, const T* values, int64_t count, char* target);
  void (*process_rows)(const RowTask<T>& task, const RowMemory<T>* rows, int count);  // <= kBatch
  void (*process_panel)(const RowTask<T>& task, T* panel, const Upcoming& upcoming);
  void (*softmax_backward)(const RowTask<T>& task, const GradientRows<T>& rows);
  // It adds the rows' terms to the sums for the weight and the bias, where those are not null.
  void (*norm_backward)(const RowTask<T>& task, const GradientRows<T>& rows, double* weight_sums,
                        double* bias_sums);
  // Between kBatch rows, one after another, and a panel. Both need room for a Word more.
  void (*to_panel)(const T* rows, int64_t width, T* panel);
  void (*from_panel)(const T* panel, int64_t width, T* rows);
};

struct InstructionSet {
  const char* name;
  Kernels<float> for_float;
  Kernels<double> for_double;
};

namespace isa {
extern const InstructionSet baseline, avx2, avx512;  // the last two on x86-64 only
}

}  // namespace pace::cpu
