/* Evaluates a piecewise polynomial on the CPU, from C.
 *
 *   cc evaluate.c $(pkg-config --cflags --libs pace)
 */
#include <math.h>
#include <pace.h>
#include <stdio.h>

int main(void) {
  /* Hardswish, exactly: 0, then x (x + 3) / 6, then x. A row is a piece, highest power first. */
  const float coeffs[3][3] = {{0, 0, 0}, {1 / 6.0f, 1 / 2.0f, 0}, {0, 1, 0}};
  const float points[4] = {-INFINITY, -3, 3, INFINITY};
  const pace_table table = {.pieces = 3, .degree = 2, .coeffs = coeffs, .points = points};

  const float x[4] = {-4, -1.5f, 1.5f, 4};
  float y[4];
  if (pace_evaluate_contiguous(&table, PACE_FLOAT32, 4, x, y, NULL) != PACE_OK) {
    fprintf(stderr, "%s\n", pace_last_error());
    return 1;
  }
  printf("%g %g %g %g\n", y[0], y[1], y[2], y[3]);
  return 0;
}
