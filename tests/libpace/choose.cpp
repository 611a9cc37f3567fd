// Prints the GPU kernel that libpace chooses for each line of its input, with no GPU:
//   multiprocessors shared-KB operation dtype pieces degree arithmetic rows width
// Streamed rows also get their launch shape.
#include <iostream>
#include <string>

#include "cuda/choice.h"

using namespace pace;
using namespace pace::cuda;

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
