/* Seeded random calls on the CPU, most telling under the sanitizers: every buffer is exactly as
 * large as it claims and holds arbitrary bits. A call either fails and writes nothing, or gives
 * the same values from the raw table, the linear scan and a plan.
 *
 *   fuzz [rounds [seed]]
 */
#include <math.h>

#include "check.h"

enum { kMostBlocks = 32, kMostDimensions = 4 };

static uint64_t state = 1;
static void* blocks[kMostBlocks];
static int block_count = 0;
static long accepted = 0;

static int below(int bound) {
  state = state * 6364136223846793005u + 1442695040888963407u;
  return (int)((state >> 33) % (uint64_t)bound);
}

static unsigned char* random_block(size_t bytes) {
  unsigned char* block = (unsigned char*)malloc(bytes ? bytes : 1);
  size_t i;
  for (i = 0; i < bytes; ++i) block[i] = (unsigned char)below(256);
  blocks[block_count++] = block;
  return block;
}

static size_t size_of(pace_dtype dtype) {
  return dtype == PACE_FLOAT64 ? 8 : dtype == PACE_FLOAT32 ? 4 : 2;
}

/* An array with the block that holds it. */
typedef struct operand {
  pace_array array;
  int64_t strides[kMostDimensions], count;
  unsigned char* block;
  size_t bytes;
} operand;

static void make_operand(operand* made, pace_dtype dtype, int ndim, const int64_t* shape,
                         int contiguous) {
  int64_t step = (int64_t)size_of(dtype), start = contiguous ? 0 : below(3);
  int64_t end = start + step;
  int axis;
  made->count = 1;
  for (axis = ndim - 1; axis >= 0; --axis) {
    const int reversed = !contiguous && below(4) == 0;
    const int64_t length = shape[axis] ? shape[axis] : 1;
    if (!contiguous && below(3) == 0) step += below(9);
    made->strides[axis] = reversed ? -step : step;
    if (reversed) start += step * (length - 1);
    end += step * (length - 1);
    step *= length;
    made->count *= shape[axis];
  }
  made->bytes = (size_t)end;
  made->block = random_block(made->bytes);
  made->array = array_of(made->block + start, dtype, ndim, shape);
  made->array.strides = made->strides;
}

/* The magnitude's bits, 0 for either zero, and all ones for any NaN; with the sign on top. */
static uint64_t canonical(const unsigned char* element, pace_dtype dtype) {
  static const uint64_t kInfinity[] = {0x7F800000u, 0x7FF0000000000000u, 0x7C00u, 0x7F80u};
  const uint64_t sign = (uint64_t)1 << (8 * size_of(dtype) - 1);
  uint64_t bits = 0;
  memcpy(&bits, element, size_of(dtype));
  return (bits & ~sign) > kInfinity[dtype] ? UINT64_MAX : (bits & ~sign) ? bits : 0;
}

static int same_values(const operand* a, const operand* b) {
  const pace_dtype dtype = a->array.dtype;
  int64_t i;
  for (i = 0; i < a->count; ++i) {
    const size_t at = (size_t)i * size_of(dtype);
    if (canonical(a->block + at, dtype) != canonical(b->block + at, dtype)) return 0;
  }
  return 1;
}

/* Ascending points, made as bit patterns so that they span every scale. */
static const void* random_points(int64_t count, pace_dtype dtype) {
  const size_t size = size_of(dtype);
  const uint64_t sign = (uint64_t)1 << (8 * size - 1);
  const uint64_t step = (sign / 1024 / (uint64_t)count * 7 >> below(8)) + 1;
  unsigned char* points = random_block((size_t)count * size);
  int64_t rank = (int64_t)(sign / 128) * (below(128) - 64), i;
  if (below(16) == 0) return points;
  for (i = 0; i < count; ++i) {
    const uint64_t bits = rank < 0 ? sign | (uint64_t)-rank : (uint64_t)rank;
    memcpy(points + (size_t)i * size, &bits, size);
    rank += (int64_t)step * below(64);
  }
  return points;
}

static pace_table random_table(void) {
  static const int32_t kWild[] = {-1, 1 << 21, INT32_MIN, INT32_MAX};
  pace_table table;
  int32_t* const fields[] = {&table.degree,       &table.layout,    &table.coeffs_dtype,
                             &table.points_dtype, &table.outside,   &table.reduction,
                             &table.arithmetic,   &table.derivative};
  ZERO(table);
  table.pieces = 1 + below(below(4) ? 20 : 400);
  table.degree = below(below(4) ? 5 : 20);
  table.layout = below(2);
  table.coeffs_dtype = below(4);
  table.points_dtype = below(2) ? table.coeffs_dtype : below(4);
  table.coeffs =
      random_block((size_t)(table.pieces * (table.degree + 1)) * size_of(table.coeffs_dtype));
  table.points = random_points(table.pieces + 1, table.points_dtype);
  if (below(4) == 0) {
    const size_t size = table.coeffs_dtype == PACE_FLOAT64 ? 8 : 4;
    table.origins = random_block((size_t)table.pieces * size);
  }
  if (below(3) == 0) table.outside = below(5);
  if (below(3) == 0) table.reduction = below(5);
  if (below(4) == 0) table.derivative = below(PACE_MAX_DERIVATIVE + 1);
  table.arithmetic = below(6) == 0;
  table.eps = below(2) ? 0.001 : 0;
  if (below(8) == 0) {
    table.arithmetic = PACE_ARITHMETIC_FIXED;
    table.outside = table.reduction ? PACE_OUTSIDE_EXTEND : PACE_OUTSIDE_CLAMP;
    table.eps = 0;
    table.x_fraction = (int16_t)(below(8) ? below(16) : below(65536) - 32768);
    table.y_fraction = (int16_t)(below(70) - 35);
    table.guard_bits = (int16_t)below(8);
    table.shift = (int16_t)below(18);
    table.y_least = -below(33000);
    table.y_most = below(33000);
  }
  if (below(16) == 0) *fields[below(8)] = kWild[below(4)];
  return table;
}

static void evaluate_three_ways(pace_table table, const operand* x, const pace_array* gate) {
  const pace_array* in = &x->array;
  operand results[3];
  pace_context scan;
  size_t bytes = 0;
  int i;
  for (i = 0; i < 3; ++i) make_operand(&results[i], in->dtype, in->ndim, in->shape, 1);
  memcpy(results[1].block, results[0].block, results[0].bytes);
  if (pace_evaluate(&table, in, gate, &results[0].array, NULL) != PACE_OK) {
    CHECK(memcmp(results[0].block, results[1].block, results[0].bytes) == 0);
    return;
  }
  if (x->count == 0) return;
  ++accepted;
  ZERO(scan);
  scan.flags = PACE_LINEAR_SCAN;
  CHECK_OK(pace_evaluate(&table, in, gate, &results[1].array, &scan));
  CHECK(same_values(&results[0], &results[1]));

  CHECK_OK(pace_plan_bytes(&table, in->dtype, &bytes));
  CHECK_OK(pace_prepare(&table, in->dtype, random_block(bytes), bytes));
  table.plan = blocks[block_count - 1];
  table.plan_dtype = in->dtype;
  CHECK_OK(pace_evaluate(&table, in, gate, &results[2].array, NULL));
  CHECK(same_values(&results[0], &results[2]));
}

static void check_outcome(pace_status status, const operand* out, const unsigned char* before) {
  CHECK(status == PACE_OK ||
        (status == PACE_ERROR_ARGUMENT && memcmp(out->block, before, out->bytes) == 0));
}

static void one_round(void) {
  const pace_table table = random_table(), second = random_table();
  const pace_dtype dtype = below(4);
  const int ndim = below(kMostDimensions + 1), contiguous = below(2);
  int64_t shape[kMostDimensions], coeffs_shape[2], width[1];
  operand x, other, out, weight, coeffs;
  unsigned char* before;
  pace_status status;
  int axis;
  for (axis = 0; axis < ndim; ++axis) shape[axis] = below(axis == ndim - 1 ? 150 : 5);
  width[0] = ndim ? shape[ndim - 1] : 1;
  coeffs_shape[0] = table.pieces;
  coeffs_shape[1] = table.degree >= 0 && table.degree < 20 ? table.degree + 1 : 1;
  make_operand(&x, dtype, ndim, shape, contiguous);
  make_operand(&other, dtype, ndim, shape, contiguous);
  make_operand(&out, dtype, ndim, shape, contiguous);
  make_operand(&weight, below(4), 1, width, below(2));
  make_operand(&coeffs, below(4), 2, coeffs_shape, below(2));
  before = (unsigned char*)memcpy(random_block(out.bytes), out.block, out.bytes);

  evaluate_three_ways(table, &x, below(3) ? NULL : &other.array);
  switch (below(5)) {
    case 0:
      status = pace_gradient(&table, &x.array, &other.array, &out.array, &coeffs.array, NULL);
      break;
    case 1:
      status = pace_softmax(&table, &second, &x.array, below(8) - 4, &out.array, NULL);
      break;
    case 2:
      status = pace_layer_norm(&table, &x.array, &weight.array, &weight.array, 0, &out.array, NULL);
      break;
    case 3:
      status = pace_rms_norm(&table, &x.array, below(2) ? &weight.array : NULL,
                             below(8) ? 1e-6 : (double)NAN, &out.array, NULL);
      break;
    default:
      status = pace_evaluate(&table, &x.array, &other.array, &out.array, NULL);
  }
  check_outcome(status, &out, before);
  while (block_count) free(blocks[--block_count]);
}

int main(int argc, char** argv) {
  const long rounds = argc > 1 ? atol(argv[1]) : 3000;
  long round;
  if (argc > 2) state = (uint64_t)atol(argv[2]);
  for (round = 0; round < rounds && !failures; ++round) one_round();
  printf("%ld rounds, %ld valid\n", round, accepted);
  CHECK(failures || accepted > rounds / 4);
  return finish();
}
