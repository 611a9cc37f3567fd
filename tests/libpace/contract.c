/* What pace.h promises, on the CPU: a few known answers, and a code for every bad argument. */
#include <math.h>

#include "check.h"

/* 2x + 1 below 1, then x^2. */
static const float kCoeffs[] = {0, 2, 1, 1, 0, 0};
static const float kPoints[] = {0, 1, 4};
static const int64_t kFour[] = {4}, kTwoByThree[] = {2, 3}, kThreeByTwo[] = {3, 2};

/* A valid call, which a test then spoils. */
static float xs[4], ys[4];
static pace_table table;
static pace_array x, y;
static pace_context context;

static void reset(void) {
  int i;
  for (i = 0; i < 4; ++i) xs[i] = (float)i, ys[i] = -1;
  ZERO(table);
  ZERO(context);
  table.pieces = 2;
  table.degree = 2;
  table.coeffs = kCoeffs;
  table.points = kPoints;
  x = array_of(xs, PACE_FLOAT32, 1, kFour);
  y = array_of(ys, PACE_FLOAT32, 1, kFour);
}

static int holds(const float* v, float a, float b, float c, float d) {
  return v[0] == a && v[1] == b && v[2] == c && v[3] == d;
}

static pace_status evaluate(void) { return pace_evaluate(&table, &x, NULL, &y, &context); }

static int refused(pace_status status) {
  return status == PACE_ERROR_ARGUMENT && pace_last_error()[0] && holds(ys, -1, -1, -1, -1);
}

#define CHECK_REFUSED(spoil, call) (reset(), (void)(spoil), CHECK(refused(call)))

static void test_values(void) {
  const int64_t backwards[] = {-(int64_t)sizeof(float)}, none[] = {0};
  float soa[6];
  const pace_array aos_array = array_of((void*)kCoeffs, PACE_FLOAT32, 2, kTwoByThree);
  const pace_array soa_array = array_of(soa, PACE_FLOAT32, 2, kThreeByTwo);

  reset();
  CHECK_OK(pace_check_table(&table));
  CHECK_OK(pace_evaluate_contiguous(&table, PACE_FLOAT32, 4, xs, ys, NULL));
  CHECK(holds(ys, 1, 1, 4, 9));
  CHECK_OK(pace_evaluate(&table, &x, &y, &y, NULL));
  CHECK(holds(ys, 1, 1, 16, 81));

  CHECK_OK(pace_aos2soa(&aos_array, &soa_array, NULL));
  table.coeffs = soa;
  table.layout = PACE_SOA;
  x.data = xs + 3;
  x.strides = backwards;
  CHECK_OK(evaluate());
  CHECK(holds(ys, 9, 4, 1, 1));

  reset();
  table.derivative = 1;
  CHECK_OK(evaluate());
  CHECK(holds(ys, 2, 2, 4, 6));

  reset();
  x = array_of(xs + 2, PACE_FLOAT32, 0, NULL);
  y = array_of(ys + 1, PACE_FLOAT32, 0, NULL);
  CHECK_OK(evaluate());
  CHECK(holds(ys, -1, 4, -1, -1));

  x = y = array_of(NULL, PACE_FLOAT32, 1, none);
  CHECK_OK(evaluate());
  CHECK_OK(pace_evaluate_contiguous(&table, PACE_FLOAT32, 0, NULL, NULL, NULL));
}

static void test_null_pointers(void) {
  size_t bytes;
  CHECK_REFUSED(0, pace_evaluate(NULL, &x, NULL, &y, NULL));
  CHECK_REFUSED(0, pace_evaluate(&table, NULL, NULL, &y, NULL));
  CHECK_REFUSED(0, pace_evaluate(&table, &x, NULL, NULL, NULL));
  CHECK_REFUSED(0, pace_evaluate_contiguous(NULL, PACE_FLOAT32, 4, xs, ys, NULL));
  CHECK_REFUSED(0, pace_evaluate_contiguous(&table, PACE_FLOAT32, 4, NULL, ys, NULL));
  CHECK_REFUSED(0, pace_evaluate_contiguous(&table, PACE_FLOAT32, 4, xs, NULL, NULL));
  CHECK_REFUSED(table.coeffs = NULL, evaluate());
  CHECK_REFUSED(table.points = NULL, evaluate());
  CHECK_REFUSED(x.data = NULL, evaluate());
  CHECK_REFUSED(y.data = NULL, evaluate());
  CHECK_REFUSED(x.shape = NULL, evaluate());
  CHECK_REFUSED(0, pace_check_table(NULL));
  CHECK_REFUSED(0, pace_plan_bytes(NULL, PACE_FLOAT32, &bytes));
  CHECK_REFUSED(0, pace_plan_bytes(&table, PACE_FLOAT32, NULL));
  CHECK_REFUSED(0, pace_prepare(&table, PACE_FLOAT32, NULL, 1 << 20));
  CHECK_REFUSED(0, pace_workspace_bytes(NULL, PACE_EVALUATE, PACE_FLOAT32, 4, NULL, &bytes));
  CHECK_REFUSED(0, pace_workspace_bytes(&table, PACE_EVALUATE, PACE_FLOAT32, 4, NULL, NULL));
  CHECK_REFUSED(0, pace_aos2soa(NULL, &y, NULL));
  CHECK_REFUSED(0, pace_soa2aos(&x, NULL, NULL));
  CHECK_REFUSED(0, pace_gradient(NULL, &x, &x, &y, NULL, NULL));
  CHECK_REFUSED(0, pace_gradient(&table, NULL, &x, &y, NULL, NULL));
  CHECK_REFUSED(0, pace_gradient(&table, &x, NULL, &y, NULL, NULL));
  CHECK_REFUSED(0, pace_softmax(NULL, &table, &x, 0, &y, NULL));
  CHECK_REFUSED(0, pace_softmax(&table, NULL, &x, 0, &y, NULL));
  CHECK_REFUSED(0, pace_layer_norm(NULL, &x, NULL, NULL, 0, &y, NULL));
  CHECK_REFUSED(0, pace_rms_norm(&table, NULL, NULL, 0, &y, NULL));
  CHECK_REFUSED(0, pace_cuda_device_count(NULL));
  CHECK_REFUSED(0, pace_cuda_device_name(0, NULL, 10));
  CHECK_REFUSED(0, pace_upload(ys, xs, sizeof xs, NULL));
  CHECK_REFUSED(0, pace_synchronize(NULL, 0));
  CHECK_REFUSED(0, pace_wait_for_stream(NULL, NULL));
  CHECK_REFUSED(0, pace_is_capturing(&context, NULL));
}

static void test_sizes(void) {
  const int64_t negative[] = {-4}, three[] = {3}, vast[] = {INT64_MAX / 2, 8};
  const int64_t vast_stride[] = {INT64_MAX / 2}, zero_stride[] = {0};
  pace_array other;
  size_t bytes;
  CHECK_REFUSED(table.pieces = 0, evaluate());
  CHECK_REFUSED(table.pieces = -1, evaluate());
  CHECK_REFUSED(table.pieces = PACE_MAX_PIECES + 1, evaluate());
  CHECK_REFUSED(table.pieces = INT64_MAX, evaluate());
  CHECK_REFUSED(table.degree = -1, evaluate());
  CHECK_REFUSED(table.degree = PACE_MAX_DEGREE + 1, evaluate());
  CHECK_REFUSED((table.pieces = PACE_MAX_PIECES, table.degree = 16), evaluate());
  CHECK_REFUSED(table.derivative = -1, evaluate());
  CHECK_REFUSED(table.derivative = PACE_MAX_DERIVATIVE + 1, evaluate());
  CHECK_REFUSED(x.ndim = y.ndim = -1, evaluate());
  CHECK_REFUSED(x.ndim = y.ndim = PACE_MAX_NDIM + 1, evaluate());
  CHECK_REFUSED(x.shape = y.shape = negative, evaluate());
  CHECK_REFUSED(y.shape = three, evaluate());
  CHECK_REFUSED((x.ndim = y.ndim = 2, x.shape = y.shape = vast), evaluate());
  CHECK_REFUSED(x.strides = vast_stride, evaluate());
  CHECK_REFUSED(y.strides = zero_stride, evaluate());
  CHECK_REFUSED((x.shape = y.shape = three, x.data = ys + 1), evaluate());
  CHECK_REFUSED(y.dtype = PACE_FLOAT16, evaluate());
  CHECK_REFUSED(0, pace_evaluate_contiguous(&table, PACE_FLOAT32, -1, xs, ys, NULL));
  CHECK_REFUSED(0, pace_evaluate_contiguous(&table, PACE_FLOAT32, INT64_MAX, xs, ys, NULL));
  CHECK_REFUSED(0, pace_workspace_bytes(&table, PACE_EVALUATE, PACE_FLOAT32, -1, NULL, &bytes));
  CHECK_REFUSED(0, pace_aos2soa(&x, &y, NULL));
  other = array_of(xs, PACE_FLOAT32, 1, three);
  CHECK_REFUSED(0, pace_evaluate(&table, &x, &other, &y, NULL));
  CHECK_REFUSED(0, pace_gradient(&table, &x, &other, &y, NULL, NULL));
  CHECK_REFUSED(0, pace_gradient(&table, &x, &x, NULL, &y, NULL));
  CHECK_REFUSED(0, pace_rms_norm(&table, &x, &other, 0, &y, NULL));
  CHECK_REFUSED(0, pace_softmax(&table, &table, &x, 1, &y, NULL));
  CHECK_REFUSED(0, pace_softmax(&table, &table, &x, -2, &y, NULL));
}

static void test_enums(int32_t unknown) {
  size_t bytes;
  CHECK_REFUSED(table.layout = unknown, evaluate());
  CHECK_REFUSED(table.coeffs_dtype = unknown, evaluate());
  CHECK_REFUSED(table.points_dtype = unknown, evaluate());
  CHECK_REFUSED(table.outside = unknown, evaluate());
  CHECK_REFUSED(table.role = unknown, evaluate());
  CHECK_REFUSED(table.reduction = unknown, evaluate());
  CHECK_REFUSED(table.arithmetic = unknown, evaluate());
  CHECK_REFUSED(x.dtype = y.dtype = unknown, evaluate());
  CHECK_REFUSED(context.backend = unknown, evaluate());
  CHECK_REFUSED(context.flags = (uint32_t)unknown, evaluate());
  CHECK_REFUSED(0, pace_plan_bytes(&table, unknown, &bytes));
  CHECK_REFUSED(0, pace_workspace_bytes(&table, unknown, PACE_FLOAT32, 4, NULL, &bytes));
}

static void test_bad_tables(void) {
  const float disordered[] = {0, 5, 4}, with_nan[] = {0, 1, NAN}, unbounded[] = {0, 1, INFINITY};
  CHECK_REFUSED(table.points = disordered, evaluate());
  CHECK_REFUSED((table.points = disordered, context.flags = PACE_LINEAR_SCAN), evaluate());
  CHECK_REFUSED(table.points = with_nan, pace_check_table(&table));
  CHECK(strchr(pace_last_error(), '2') != NULL);
  CHECK_REFUSED((table.points = unbounded, table.outside = PACE_OUTSIDE_PERIODIC), evaluate());
  CHECK_REFUSED(table.reserved[6] = 1, evaluate());
  CHECK_REFUSED(table.domain_high = 1, evaluate());
  CHECK_REFUSED((table.arithmetic = PACE_ARITHMETIC_PACE, table.domain_low = 1), evaluate());
  CHECK_REFUSED((table.reduction = PACE_REDUCE_SQRT, table.role = PACE_ROLE_RSQRT), evaluate());
  CHECK_REFUSED((table.reduction = PACE_REDUCE_EXP, table.outside = PACE_OUTSIDE_NAN), evaluate());
  CHECK_REFUSED((table.arithmetic = PACE_ARITHMETIC_PACE, table.origins = kPoints), evaluate());
  CHECK_REFUSED((table.arithmetic = PACE_ARITHMETIC_PACE, x.dtype = y.dtype = PACE_FLOAT16),
                evaluate());
}

/* The same pieces on whole numbers, with y at most 7. */
static void reset_to_fixed_point(void) {
  reset();
  table.arithmetic = PACE_ARITHMETIC_FIXED;
  table.outside = PACE_OUTSIDE_CLAMP;
  table.y_most = 7;
}

static void test_fixed_point(void) {
  reset_to_fixed_point();
  xs[0] = -9, xs[1] = 1.5f, xs[2] = 2.5f;
  CHECK_OK(evaluate());
  CHECK(holds(ys, 1, 4, 4, 7));
  CHECK_REFUSED(table.shift = 1, evaluate());
  CHECK_REFUSED((reset_to_fixed_point(), table.outside = PACE_OUTSIDE_NAN), evaluate());
  CHECK_REFUSED((reset_to_fixed_point(), table.shift = 17), evaluate());
  CHECK_REFUSED((reset_to_fixed_point(), table.x_fraction = -33), evaluate());
  CHECK_REFUSED((reset_to_fixed_point(), table.y_least = 8), evaluate());
}

static void test_plans(void) {
  size_t bytes = 0, scratch = 1;
  char *plan, *moved;
  reset();
  CHECK_OK(pace_plan_bytes(&table, PACE_FLOAT32, &bytes));
  plan = (char*)malloc(bytes);
  moved = (char*)calloc(bytes + 16, 1);
  CHECK_REFUSED(0, pace_prepare(&table, PACE_FLOAT32, plan, bytes - 1));
  CHECK_OK(pace_prepare(&table, PACE_FLOAT32, plan, bytes));
  memcpy(moved + 4, plan, bytes);
  CHECK_REFUSED(table.plan = moved + 4, evaluate());
  CHECK_REFUSED((table.plan = plan, table.plan_dtype = PACE_FLOAT64), evaluate());

  reset();
  memcpy(moved + 16, plan, bytes);
  free(plan);
  table.plan = moved + 16;
  table.coeffs = table.points = NULL;
  CHECK_OK(evaluate());
  CHECK(holds(ys, 1, 1, 4, 9));
  table.derivative = 2;
  CHECK_OK(evaluate());
  CHECK(holds(ys, 0, 2, 2, 2));
  CHECK_OK(pace_workspace_bytes(&table, PACE_GRADIENT_COEFFS, PACE_FLOAT32, 4, NULL, &scratch));
  CHECK(scratch == 0);
  free(moved);
}

static void test_a_gpu_that_is_not_there(void) {
  int32_t count = -1;
  char name[8];
  const pace_status status = pace_cuda_device_count(&count);
  CHECK(count > 0 ? status == PACE_OK : count == 0 && status == PACE_ERROR_UNAVAILABLE);
  reset();
  context.backend = PACE_CUDA;
  context.device = count;
  CHECK(evaluate() == PACE_ERROR_UNAVAILABLE);
  CHECK(strstr(pace_last_error(), "CUDA") || strstr(pace_last_error(), "GPU"));
  CHECK(pace_synchronize(&context, 0) == PACE_ERROR_UNAVAILABLE);
  CHECK(pace_upload(ys, xs, sizeof xs, &context) == PACE_ERROR_UNAVAILABLE);
  CHECK(pace_cuda_device_name(count, name, sizeof name) == PACE_ERROR_UNAVAILABLE);
  context.device = -1;
  CHECK(evaluate() != PACE_OK);
  CHECK(holds(ys, -1, -1, -1, -1));
  if (count > 0) {
    CHECK_OK(pace_cuda_device_name(0, name, sizeof name));
    CHECK(strlen(name) == sizeof name - 1);
  }
}

int main(void) {
  int major, minor, patch;
  CHECK(pace_last_error() != NULL && pace_cuda_architectures() != NULL);
  CHECK(sscanf(pace_version(), "%d.%d.%d", &major, &minor, &patch) == 3);
  test_null_pointers();
  test_sizes();
  test_enums(-1);
  test_enums(1000);
  test_bad_tables();
  test_fixed_point();
  test_plans();
  test_a_gpu_that_is_not_there();
  test_values();
  return finish();
}
