// Compiles a loop once for each instruction set, and runs the best that this CPU has.
#pragma once

namespace pace::cpu {

#if defined(__x86_64__)

template <class Loop>
__attribute__((flatten, target("avx2,fma,bmi2,avx512f,avx512vl,avx512bw,avx512dq"))) void
run_avx512(const Loop& loop) {
  loop();
}

template <class Loop>
__attribute__((flatten, target("avx2,fma,bmi2"))) void run_avx2(const Loop& loop) {
  loop();
}

template <class Loop>
void vectorised(const Loop& loop) {
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    run_avx512(loop);
  } else if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
             __builtin_cpu_supports("bmi2")) {
    run_avx2(loop);
  } else {
    loop();
  }
}

#else

template <class Loop>
__attribute__((flatten)) void vectorised(const Loop& loop) {
  loop();
}

#endif

}  // namespace pace::cpu
