/* Preloaded: counts the threads that are started, and can refuse them. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>

int threads_started, refuse_threads;

int pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*body)(void*),
                   void* argument) {
  __typeof__(pthread_create)* real = dlsym(RTLD_NEXT, "pthread_create");
  __atomic_add_fetch(&threads_started, 1, __ATOMIC_SEQ_CST);
  return refuse_threads ? EAGAIN : real(thread, attributes, body, argument);
}
