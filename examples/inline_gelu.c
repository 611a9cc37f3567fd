/* Calls a table from plain C, with no libpace. First write its header:
 *
 *   pypace fit gelu --pieces 8 --degree 2 -o gelu.json
 *   pypace export gelu.json --format inline -o gelu.h
 *   cc inline_gelu.c -I. -lm
 */
#include <stdio.h>

#include "gelu.h"

int main(void) {
  for (int x = -2; x <= 2; ++x) printf("%.2f\n", gelu((float)x));
  return 0;
}
