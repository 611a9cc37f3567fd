/* Evaluates a piecewise polynomial on the GPU, from C. The CUDA runtime is here for the memory and
 * the stream, which are the caller's; libpace itself does not need it.
 *
 *   nvcc evaluate_gpu.c $(pkg-config --cflags --libs pace)
 */
#include <cuda_runtime_api.h>
#include <math.h>
#include <pace.h>
#include <stdio.h>
#include <stdlib.h>

static void fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static void check_pace(pace_status status) {
  if (status != PACE_OK) fail(pace_last_error());
}

static void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) fail(cudaGetErrorString(status));
}

int main(void) {
  /* Hardswish, exactly: 0, then x (x + 3) / 6, then x. A row is a piece, highest power first. */
  const float coeffs[3][3] = {{0, 0, 0}, {1 / 6.0f, 1 / 2.0f, 0}, {0, 1, 0}};
  const float points[4] = {-INFINITY, -3, 3, INFINITY};
  pace_table table = {.pieces = 3, .degree = 2, .coeffs = coeffs, .points = points};

  int32_t gpus;
  check_pace(pace_cuda_device_count(&gpus));
  cudaStream_t stream;
  check_cuda(cudaStreamCreate(&stream));
  const pace_context gpu = {.backend = PACE_CUDA, .device = 0, .stream = stream};

  /* Once: check and index the table on the host, and copy that plan to the GPU. */
  size_t plan_bytes;
  check_pace(pace_plan_bytes(&table, PACE_FLOAT32, &plan_bytes));
  void *host_plan = malloc(plan_bytes), *device_plan;
  check_pace(pace_prepare(&table, PACE_FLOAT32, host_plan, plan_bytes));
  check_cuda(cudaMalloc(&device_plan, plan_bytes));
  check_pace(pace_upload(device_plan, host_plan, plan_bytes, &gpu));
  free(host_plan);
  table.plan = device_plan;
  table.plan_dtype = PACE_FLOAT32;

  /* Any number of times: evaluate, here in place. */
  float values[4] = {-4, -1.5f, 1.5f, 4};
  void* x;
  check_cuda(cudaMalloc(&x, sizeof values));
  check_pace(pace_upload(x, values, sizeof values, &gpu));
  check_pace(pace_evaluate_contiguous(&table, PACE_FLOAT32, 4, x, x, &gpu));
  check_cuda(cudaMemcpyAsync(values, x, sizeof values, cudaMemcpyDeviceToHost, stream));
  check_cuda(cudaStreamSynchronize(stream));
  printf("%g %g %g %g\n", values[0], values[1], values[2], values[3]);

  check_cuda(cudaFree(x));
  check_cuda(cudaFree(device_plan));
  check_cuda(cudaStreamDestroy(stream));
  return 0;
}
