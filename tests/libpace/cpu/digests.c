/* Runs every CPU kernel on fixed inputs and prints a digest of each result, which must be the same
 * in every instruction set and on every machine. Values are also compared with the scalar path's.
 * Arrays end at a page that cannot be touched. */
#define _DEFAULT_SOURCE
#include <math.h>
#include <pace.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define EACH(value, list) \
  for (const int* value = list; value < list + sizeof list / sizeof *list; ++value)

enum { kMostBytes = 1 << 20, kCount = 4700 }; /* enough elements for every layout of a table */
static const int kSizes[] = {4, 8, 2, 2};
static char *x, *gate, *out, *expected, *coeffs, *origins, *sums; /* where each array ends */
static double points[2050];
static char label[100];

static void require(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "%s: %s\n", label, what);
  exit(1);
}

static void succeed(pace_status status) { require(status == PACE_OK, pace_last_error()); }

static char* guarded_end(void) {
  const size_t page = (size_t)sysconf(_SC_PAGESIZE);
  char* start = mmap(0, kMostBytes + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  require(start != MAP_FAILED && mprotect(start + kMostBytes, page, PROT_NONE) == 0, "no memory");
  return start + kMostBytes;
}

static double uniform(void) {
  static uint64_t state = 1;
  state = state * 6364136223846793005u + 1442695040888963407u;
  return (double)(state >> 11) * 0x1p-53;
}

/* Any nearby value of the dtype will do. */
static void put(char* array, pace_dtype dtype, int index, double value) {
  const float single = (float)value;
  uint32_t bits;
  memcpy(&bits, &single, 4);
  const int exponent = (int)(bits >> 23 & 255) - 112;
  const uint32_t size = exponent < 1 ? 0 : (exponent > 30 ? 31u : (uint32_t)exponent) << 10;
  const uint32_t float16 = (bits >> 16 & 0x8000) | size | (bits >> 13 & 1023);
  const uint16_t half = (uint16_t)(dtype == PACE_FLOAT16 ? float16 : bits >> 16);
  const void* sources[] = {&single, &value, &half, &half};
  memcpy(array + index * kSizes[dtype], sources[dtype], (size_t)kSizes[dtype]);
}

static char* last(char* end, pace_dtype dtype, int count) { return end - count * kSizes[dtype]; }

static char* fill(char* end, pace_dtype dtype, int count, double low, double high) {
  char* array = last(end, dtype, count);
  for (int i = 0; i < count; ++i) put(array, dtype, i, low + (high - low) * uniform());
  return array;
}

/* All NaNs count as one. */
static uint64_t digest(const char* array, pace_dtype dtype, int count) {
  const uint64_t infinities[] = {0x7f800000, 0x7ff0000000000000, 0x7c00, 0x7f80};
  const uint64_t sign = (uint64_t)1 << (8 * kSizes[dtype] - 1);
  uint64_t hash = 0;
  for (int i = 0; i < count; ++i) {
    uint64_t bits = 0;
    memcpy(&bits, array + i * kSizes[dtype], (size_t)kSizes[dtype]);
    hash = (hash ^ hash >> 29 ^ ((bits & ~sign) > infinities[dtype] ? ~0u : bits)) * 0x100000001b3;
  }
  return hash;
}

static void report(const char* what, const char* array, pace_dtype dtype, int count) {
  printf("%s: %s %016llx\n", label, what, (unsigned long long)digest(array, dtype, count));
}

/* Modes are the outside modes and then the reductions. */
static pace_table random_table(int pieces, int degree, pace_dtype dtype, int mode, int hardware) {
  const pace_dtype origins_dtype = dtype == PACE_FLOAT64 ? dtype : PACE_FLOAT32;
  pace_table table = {0};
  points[0] = mode > 4 ? 1 : mode == 4 ? -0.35 : -3;
  for (int i = 0; i < pieces; ++i) {
    const double gap = i % 7 == 3 ? 0 : uniform() * uniform();
    points[i + 1] = points[i] + gap * (mode == 4 ? 3 : mode > 4 ? 10 : 28) / pieces;
  }
  table.pieces = pieces;
  table.degree = degree;
  table.coeffs = fill(coeffs, dtype, pieces * (degree + 1), -0.1, 1);
  table.coeffs_dtype = dtype;
  table.points = points;
  table.points_dtype = PACE_FLOAT64;
  table.origins = !hardware && uniform() < 0.5 ? fill(origins, origins_dtype, pieces, -1, 1) : 0;
  table.outside = mode < 4 ? mode : 0;
  table.reduction = mode < 4 ? 0 : mode - 3;
  table.arithmetic = hardware;
  return table;
}

static void elementwise(pace_table table, pace_dtype dtype, int count, int planned) {
  static const double special[] = {INFINITY, -INFINITY, NAN, 0, -0.0, 1e-42, 1e-310, 3e38, -1e300};
  const int64_t length = count, shape[] = {table.pieces, table.degree + 1};
  const int sum_count = (int)(shape[0] * shape[1]);
  const pace_array xs = {fill(x, dtype, count, -4, 4), dtype, 1, &length, 0};
  const pace_array gates = {fill(gate, dtype, count, -2, 2), dtype, 1, &length, 0};
  const pace_array got = {last(out, dtype, count), dtype, 1, &length, 0};
  const pace_array wanted = {last(expected, dtype, count), dtype, 1, &length, 0};
  const pace_array totals = {last(sums, PACE_FLOAT64, sum_count), PACE_FLOAT64, 2, shape, 0};
  const pace_context scalar = {PACE_CPU, 0, 0, 0, 0, PACE_LINEAR_SCAN};
  pace_table quick = table;
  sprintf(label, "%d x %d, dtypes %d %d, outside %d, reduction %d, arithmetic %d, count %d",
          (int)table.pieces, table.degree, table.coeffs_dtype, dtype, table.outside,
          table.reduction, table.arithmetic, count);
  if (planned) {
    size_t bytes;
    succeed(pace_plan_bytes(&table, dtype, &bytes));
    succeed(pace_prepare(&table, dtype, sums - bytes, bytes));
    quick.plan = sums - bytes;
    quick.plan_dtype = dtype;
  } else {
    succeed(pace_gradient(&table, &xs, &gates, &got, &totals, 0));
    succeed(pace_gradient(&table, &xs, &gates, &wanted, 0, &scalar));
    require(digest(got.data, dtype, count) == digest(wanted.data, dtype, count), "grad_x differs");
    report("grad_coeffs", totals.data, PACE_FLOAT64, sum_count);
  }
  for (int i = 0; i < count; i += 5) {
    put(xs.data, dtype, i, points[i / 5 % (table.pieces + 1)] * (1 + (i % 3 - 1) * 1e-13));
  }
  for (int i = 0; i < 9 && 71 * i < count; ++i) put(xs.data, dtype, count - 1 - 71 * i, special[i]);
  for (int variant = 0; variant < 3; ++variant) {
    quick.derivative = table.derivative = variant == 2;
    succeed(pace_evaluate(&quick, &xs, variant ? &gates : 0, &got, 0));
    succeed(pace_evaluate(&table, &xs, variant ? &gates : 0, &wanted, &scalar));
    require(digest(got.data, dtype, count) == digest(wanted.data, dtype, count), "values differ");
    report("values", got.data, dtype, count);
  }
}

static void rows(const pace_table* exp, pace_dtype dtype, int height, int width) {
  const int count = height * width;
  const int64_t shape[] = {height, width};
  const pace_array xs = {fill(x, dtype, count, -9, 3), dtype, 2, shape, 0};
  const pace_array weight = {fill(gate, dtype, width, -2, 2), dtype, 1, shape + 1, 0};
  const pace_array got = {last(out, dtype, count), dtype, 2, shape, 0};
  pace_table reciprocal = *exp, rsqrt = *exp;
  reciprocal.reduction = PACE_REDUCE_RECIPROCAL;
  rsqrt.reduction = PACE_REDUCE_RSQRT;
  sprintf(label, "%d pieces, dtypes %d %d, shape %d x %d", (int)exp->pieces, exp->coeffs_dtype,
          dtype, height, width);
  for (int operation = 0; operation < 4; ++operation) {
    succeed(operation < 2    ? pace_softmax(exp, &reciprocal, &xs, operation, &got, 0)
            : operation == 2 ? pace_layer_norm(&rsqrt, &xs, &weight, &weight, 1e-5, &got, 0)
                             : pace_rms_norm(&rsqrt, &xs, 0, 1e-5, &got, 0));
    report("rows", got.data, dtype, count);
  }
  const pace_array grad_weight = {last(expected, dtype, width), dtype, 1, shape + 1, 0};
  succeed(pace_softmax_backward(exp, &reciprocal, &xs, &xs, 1, &got, 0));
  report("softmax backward", got.data, dtype, count);
  succeed(pace_layer_norm_backward(&rsqrt, &xs, &weight, 0, &xs, 1e-5, &got, &grad_weight, 0, 0));
  report("norm backward", got.data, dtype, count);
  report("norm's weight", grad_weight.data, dtype, width);
}

int main(void) {
  static const int pieces[] = {1, 2, 3, 8, 9, 16, 17, 33, 64, 65, 200, 512, 513};
  static const int counts[] = {1, 63, 64, 65, 300}, row_pieces[] = {4, 16, 70};
  static const int widths[] = {1, 3, 17, 63, 64, 100, 257};
  char** ends[] = {&x, &gate, &out, &expected, &coeffs, &origins, &sums};
  const char* name;
  int turn = 0;
  for (int i = 0; i < 7; ++i) *ends[i] = guarded_end();
  succeed(pace_cpu_instruction_set(&name));
  puts(name);

  for (pace_dtype dtype = 0; dtype < 4; ++dtype) {
    const pace_dtype wide = dtype == PACE_FLOAT64 ? dtype : PACE_FLOAT32;
    if (dtype == wide) EACH(p, pieces) {
        const int count = *p > 64 ? kCount : 700;
        elementwise(random_table(*p, turn++ % 10, dtype, 0, 0), dtype, count, 0);
      }
    for (int mode = 0; mode < 8; ++mode) {
      elementwise(random_table(mode % 2 ? 7 : 40, 3, wide, mode, 0), dtype, 700, 0);
      if (dtype == PACE_FLOAT64 || (mode > 0 && mode < 5)) continue;
      elementwise(random_table(8, 2, dtype, mode, 1), dtype, 700, 0);
    }
    elementwise(random_table(5, 4, PACE_FLOAT64, 0, 0), dtype, 700, 0);
    EACH(count, counts) {
      if (dtype == wide || *count == 65)
        elementwise(random_table(20, 1, wide, 0, 0), dtype, *count, 1);
    }
    EACH(width, widths) {
      const int mode = ++turn % 4 ? 4 : 0;
      const pace_table exp = random_table(row_pieces[turn % 3], 3, wide, mode, 0);
      rows(&exp, dtype, *width < 64 ? 70 : 17, *width);
    }
    for (pace_dtype format = PACE_FLOAT16; format <= PACE_BFLOAT16; ++format) {
      const pace_table exp = random_table(8, 2, format, 0, 1);
      rows(&exp, dtype, 17, 70);
    }
  }
  return 0;
}
