#include "cpu/threads.h"

#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <thread>
#include <vector>

namespace pace::cpu {

int thread_count(int64_t elements) {
  constexpr int64_t kElementsPerThread = 1 << 18;  // several times the cost of starting one
  if (elements < 2 * kElementsPerThread) return 1;
  cpu_set_t cpus;
  int64_t limit = sched_getaffinity(0, sizeof cpus, &cpus) == 0
                      ? CPU_COUNT(&cpus)
                      : std::thread::hardware_concurrency();
  if (const char* text = std::getenv("OMP_NUM_THREADS")) {
    const int64_t wanted = std::strtol(text, nullptr, 10);
    if (wanted > 0) limit = std::min(limit, wanted);
  }
  return int(std::max<int64_t>(1, std::min(limit, elements / kElementsPerThread)));
}

void run_shares(int shares, int64_t count, const Work& work) {
  const auto run = [&](int share) {
    const auto edge = [&](int index) { return int64_t(__int128_t(count) * index / shares); };
    work(share, edge(share), edge(share + 1));
  };
  std::vector<std::thread> threads;
  threads.reserve(shares);
  for (int share = 1; share < shares; ++share) {
    try {
      threads.emplace_back(run, share);
    } catch (const std::exception&) {
      run(share);  // the process may start no more threads
    }
  }
  run(0);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace pace::cpu
