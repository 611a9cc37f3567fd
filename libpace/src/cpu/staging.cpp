#include "cpu/staging.h"

namespace pace::cpu {
namespace {

template <class Element>
void copy_as(const char* source, int64_t source_step, int64_t count, char* target,
             int64_t target_step) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    write(target + i * target_step, read<Element>(source + i * source_step));
  }
}

void copy(int size, const char* source, int64_t source_step, int64_t count, char* target,
          int64_t target_step) {
  if (source_step == size && target_step == size && count >= 8) {
    memcpy(target, source, count * size);
  } else if (size == 4) {
    copy_as<uint32_t>(source, source_step, count, target, target_step);
  } else if (size == 8) {
    copy_as<uint64_t>(source, source_step, count, target, target_step);
  } else {
    copy_as<uint16_t>(source, source_step, count, target, target_step);
  }
}

// Calls visit(done, address, length) for each stretch of a row among the elements.
template <class Visit>
void walk(const Space& space, const Operand& operand, int64_t first, int count, Visit visit) {
  for (int done = 0; done < count;) {
    Place place = space.place(operand, first + done);
    const int end = done + int(smaller<int64_t>(place.left_in_plane, count - done));
    // Within a plane, the next row is found without dividing.
    while (true) {
      const int length = int(smaller<int64_t>(place.left_in_row, end - done));
      visit(done, place.address, length);
      if ((done += length) == end) break;
      place.address += operand.strides[1] - (space.width() - length) * operand.strides[0];
      place.left_in_row = space.width();
    }
  }
}

}  // namespace

void gather(int size, const char* source, int64_t step, int64_t count, char* staged) {
  copy(size, source, step, count, staged, size);
}

void scatter(int size, const char* staged, int64_t count, char* target, int64_t step) {
  copy(size, staged, size, count, target, step);
}

void gather(const Elements& part, const Operand& operand, int64_t first, int count, char* staged,
            int64_t shift) {
  const int size = size_of(part.dtype);
  walk(part.space, operand, first, count, [&](int done, const char* address, int length) {
    gather(size, address + shift, operand.strides[0], length, staged + done * size);
  });
}

void scatter(const Elements& part, const Operand& operand, int64_t first, int count,
             const char* staged, int64_t shift) {
  const int size = size_of(part.dtype);
  walk(part.space, operand, first, count, [&](int done, char* address, int length) {
    scatter(size, staged + done * size, length, address + shift, operand.strides[0]);
  });
}

}  // namespace pace::cpu
