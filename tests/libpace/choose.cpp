// Prints the GPU kernel that libpace chooses for each line of its input, with no GPU:
//   multiprocessors shared-KB operation dtype pieces degree arithmetic rows width
// Streamed rows also get their launch shape.
#include <iostream>
#include <string>

#include "cuda/choice.h"
#include "cuda/columns/choice.h"

using namespace pace;
using namespace pace::cuda;

// Vector values, their gradient for x, or a column for each index of the last axis.
static ColumnChoice choose_for_columns(const Device& device, const std::string& operation,
                                       pace_table table, Elements part, int columns) {
  const int size = size_of(part.dtype);
  const bool shares_x = operation.find("values") == 0, total = operation == "values_backward";
  const bool has_sums = operation == "channel_sums";
  const Operand narrow{part.x.data, {size}}, wide{part.x.data, {columns * size}};
  table.columns = columns;
  table.column_use = PACE_VALUES;
  table.derivative = total || has_sums;
  part.space.sizes[0].divisor = part.space.count /= columns;
  part.x = shares_x ? narrow : wide;
  part.gate = table.derivative ? wide : Operand{};
  part.out = total ? narrow : wide;
  const ColumnSteps steps{columns, shares_x ? 0 : size, size, total ? 0 : size, shares_x, total};
  return total ? choose_column_total<float>(device, table, part, steps)
               : choose_columns<float>(device, table, part, steps, has_sums, false);
}

int main() {
  int multiprocessors, kilobytes, pieces, degree, arithmetic;
  pace_dtype dtype;
  int64_t rows, width;
  std::string operation;
  while (std::cin >> multiprocessors >> kilobytes >> operation >> dtype >> pieces >> degree >>
         arithmetic >> rows >> width) {
    Device device{multiprocessors, (kilobytes << 10) + kReservedSharedBytes, kilobytes << 10,
                  false};
    device.has_clusters = kilobytes > 200;
    alignas(16) char memory[16];  // never read
    pace_table table{};
    table.pieces = pieces;
    table.degree = degree;
    table.coeffs_dtype = arithmetic == PACE_ARITHMETIC_PACE ? dtype : PACE_FLOAT32;
    table.arithmetic = arithmetic;
    table.plan = operation == "unplanned" ? nullptr : memory;

    const int size = size_of(dtype), arithmetic_size = larger(size, 4);
    const bool has_rows = operation.find("softmax") == 0 || operation.find("norm") == 0;
    const bool backward = operation.find("_backward") != std::string::npos;
    const int64_t count = has_rows ? rows : rows * width;
    const Operand operand{memory, {has_rows ? width * size : size}, !has_rows};
    const Elements part{{count, 1, {{count, 0, 0}}},    dtype, operand, {}, operand,
                        backward ? operand : Operand{}, {}};
    const Line line{width, size, size, size};

    Choice choice;
    if (operation.find("softmax") == 0) {
      table.reduction = arithmetic ? PACE_REDUCE_NONE : PACE_REDUCE_EXP;
      choice = choose_softmax(device, table, table, part, line);
    } else if (has_rows) {
      table.reduction = PACE_REDUCE_RSQRT;
      choice = choose_norm(device, table, {}, part, line);
    } else if (operation == "gate_backward") {
      choice = choose_gate_backward(device, table, part, 0, true);
    } else if (operation.find("values") == 0 || operation.find("channel") == 0) {
      choice.kernel = choose_for_columns(device, operation, table, part, int(width)).kernel;
    } else if (operation == "sums") {
      table.derivative = 1;
      choice = choose_coefficient_sums(device, table, part, 0);
    } else {
      choice = choose_evaluation(device, table, part, 0, true);
    }
    Grid grid{1, kWarp, choice.shared_bytes};
    if (choice.kernel == Kernel::kStreamed || choice.kernel == Kernel::kStreamedGrid) {
      grid = tile_streams(device, part, line, arithmetic_size, choice.shared_bytes,
                          operation == "norm_backward" ? 2 : 0)
                 .grid;
    }
    std::cout << name_of(choice.kernel) << ',' << grid.shared_bytes << ',' << grid.blocks << ','
              << grid.threads << ',' << grid.cluster << '\n';
  }
}
