// Whether views share bytes. A case too intricate to settle quickly counts as overlapping.
#pragma once

#include "view.h"

namespace pace {

bool may_overlap(const View& a, const View& b);
bool may_overlap_itself(const View& view);

}  // namespace pace
