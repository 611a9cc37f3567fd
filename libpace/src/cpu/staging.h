// Copies between the caller's arrays, whatever their strides, and contiguous memory.
#pragma once

#include "core/space.h"

namespace pace::cpu {

// The elements staged at a time: whole batches, that stay in the L1 cache.
constexpr int kStagedCount = 1024;

// `count` elements that are `step` bytes apart.
void gather(int size, const char* source, int64_t step, int64_t count, char* staged);
void scatter(int size, const char* staged, int64_t count, char* target, int64_t step);

// Elements [first, first + count) of an operand, with their addresses moved by `shift` bytes.
void gather(const Elements& part, const Operand& operand, int64_t first, int count, char* staged,
            int64_t shift = 0);
void scatter(const Elements& part, const Operand& operand, int64_t first, int count,
             const char* staged, int64_t shift = 0);

}  // namespace pace::cpu
