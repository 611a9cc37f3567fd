// Checks of a caller's table.
#pragma once

#include "view.h"

namespace pace {

// Checks the fields, and returns the table with its layout made PACE_STRIDED.
pace_table checked_fields(const pace_table* table);

// The same, and its pointers must serve x of this dtype.
pace_table checked_table(const pace_table* table, pace_dtype x_dtype);

const char* role_name(pace_role role);

// A range-reduced table serves only its own function.
void require_serves(const pace_table& table, pace_role role);

// The hardware's tables take only their own format, unless a role says otherwise.
void require_accepts(const pace_table& table, pace_dtype x_dtype);

// For a table in host memory. A plan has been checked already.
void require_good_points(const pace_table& table);

// A result must not overwrite the table.
void require_apart(const View& result, const pace_table& table);

}  // namespace pace
