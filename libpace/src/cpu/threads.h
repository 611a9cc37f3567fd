// Threads are started for a call and joined before it returns, so there is no pool to lose in a
// fork or to compete with a framework's.
#pragma once

#include <cstdint>
#include <functional>

namespace pace::cpu {

// How many threads suit work of about this many elements, within OMP_NUM_THREADS and the affinity.
int thread_count(int64_t elements);

// Calls work(share, begin, end) for `shares` even shares of [0, count), each on its own thread.
// `work` must not throw.
using Work = std::function<void(int, int64_t, int64_t)>;
void run_shares(int shares, int64_t count, const Work& work);

template <class Body>
void share_out(int shares, int64_t count, const Body& body) {
  if (shares == 1) return body(0, 0, count);
  run_shares(shares, count, std::cref(body));
}

}  // namespace pace::cpu
