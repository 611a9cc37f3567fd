// Threads are started for a call and joined before it returns. So they have the caller's affinity
// and float mode, and there is no pool to lose in a fork or to compete with a framework's.
#pragma once

#include <cstdint>

namespace pace::cpu {

// The elements that a thread takes at a time.
constexpr int64_t kGrain = 1 << 16;

// How many threads suit work of about this many elements, within OMP_NUM_THREADS and the affinity.
int thread_count(int64_t elements);

struct Work {
  void (*call)(const void* body, int thread, int64_t begin, int64_t end);
  const void* body;
};

void run_on_threads(int threads, int64_t count, int64_t grain, Work work);

// Covers [0, count) with calls of body(thread, begin, end), each beginning at a multiple of the
// grain. Whichever thread is free takes the next. `body` must not throw.
template <class Body>
void share_out(int threads, int64_t count, int64_t grain, const Body& body) {
  const auto call = [](const void* erased, int thread, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(erased))(thread, begin, end);
  };
  run_on_threads(threads, count, grain, {call, &body});
}

}  // namespace pace::cpu
