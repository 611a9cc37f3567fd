// What pace_evaluate and pace_gradient do for a table with columns.
#pragma once

#include "view.h"

namespace pace {

// In a gradient, `gate` is grad_out, `out` is grad_x, and the table's derivative is the next one.
void run_columns(const pace_table& table, bool is_gradient, const View& x, const View& gate,
                 const View& out, const View& grad_coeffs, const pace_context& context);

size_t columns_workspace_bytes(const pace_table& table, pace_operation operation,
                               pace_dtype x_dtype, const pace_context& context);

}  // namespace pace
