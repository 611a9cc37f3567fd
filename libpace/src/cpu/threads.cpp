#include "cpu/threads.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "core/portable.h"

namespace pace::cpu {
namespace {

struct Team {
  int threads;
  int64_t count, grain;
  Work work;
  std::atomic<int64_t> next{0};

  // Long ranges come first, which keeps threads off each other's pages, and short ones last, so
  // that all finish together.
  void take_ranges(int thread) {
    for (int64_t begin = next; begin < count;) {
      const int64_t grains = larger<int64_t>((count - begin) / grain / (2 * threads), 1);
      const int64_t end = smaller(begin + grains * grain, count);
      if (!next.compare_exchange_weak(begin, end)) continue;
      work.call(work.body, thread, begin, end);
      begin = next;
    }
  }
};

struct Member {
  Team* team;
  int thread;
};

// Each member starts two more, so a large team is at work soon. If the process may start no more
// threads, the others do their share.
void* run_member(void* argument) {
  const auto [team, thread] = *static_cast<Member*>(argument);
  Member children[] = {{team, 2 * thread + 1}, {team, 2 * thread + 2}};
  pthread_t handles[2];
  int started = 0;
  for (Member& child : children) {
    if (child.thread >= team->threads || team->next >= team->count) break;
    started += pthread_create(&handles[started], nullptr, run_member, &child) == 0;
  }
  team->take_ranges(thread);
  while (started > 0) pthread_join(handles[--started], nullptr);
  return nullptr;
}

int64_t allowed_cpus() {
  cpu_set_t cpus[8];  // Linux takes up to 8,192 CPUs
  if (sched_getaffinity(0, sizeof cpus, cpus) != 0) return sysconf(_SC_NPROCESSORS_ONLN);
  return CPU_COUNT_S(sizeof cpus, cpus);
}

}  // namespace

int thread_count(int64_t elements) {
  constexpr int64_t kElementsPerThread = 1 << 18;  // more than the cost of starting one
  if (elements < 2 * kElementsPerThread) return 1;
  int64_t limit = smaller(allowed_cpus(), elements / kElementsPerThread);
  if (const char* text = std::getenv("OMP_NUM_THREADS")) {
    const int64_t wanted = std::strtol(text, nullptr, 10);  // the first of a list
    if (wanted > 0) limit = smaller(limit, wanted);
  }
  return int(larger<int64_t>(limit, 1));
}

void run_on_threads(int threads, int64_t count, int64_t grain, Work work) {
  if (threads == 1 || count <= grain) return work.call(work.body, 0, 0, count);
  Team team{int(smaller<int64_t>(threads, ceil_div(count, grain))), count, grain, work};
  Member caller{&team, 0};
  run_member(&caller);
}

}  // namespace pace::cpu
