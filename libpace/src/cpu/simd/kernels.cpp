// Compiled once for each instruction set, which PACE_ISA names. All but this one symbol are local.
#include "cpu/simd/columns.h"
#include "cpu/simd/one_row.h"
#include "cpu/simd/panel.h"
#include "cpu/simd/row_gradients.h"

namespace pace::cpu {

template <class T>
static constexpr Kernels<T> kKernels{kMostInTree,
                                     kColumnVectors * kLanes<T>,
                                     evaluate_run<T>,
                                     evaluate_run_in_role<T>,
                                     differentiate_run<T>,
                                     process_columns<T>,
                                     evaluate_values<T>,
                                     widen<T>,
                                     narrow<T>,
                                     process_rows<T>,
                                     process_panel<T>,
                                     softmax_backward<T>,
                                     norm_backward<T>,
                                     to_panel<T>,
                                     from_panel<T>};

const InstructionSet isa::PACE_ISA{kIsaName, kKernels<float>, kKernels<double>};

}  // namespace pace::cpu
