// A count of events that threads can wait on: they spin for a while, and then sleep. It has no lock.
#pragma once

#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#if defined(__linux__)
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "runtime/base.h"

struct event {
    _Alignas(CACHE_LINE) atomic_uint count;
    atomic_int sleepers;
};

#if defined(__linux__)
INLINE void sleep_unless_changed(atomic_uint *word, unsigned seen) {
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
}
INLINE void wake_sleepers(atomic_uint *word) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT32_MAX, NULL, NULL, 0); }
#else  // Without a futex, a sleeper looks again every millisecond.
INLINE void sleep_unless_changed(atomic_uint *word, unsigned seen) {
    if (atomic_load(word) == seen) nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
}
INLINE void wake_sleepers(atomic_uint *word) { (void)word; }
#endif

INLINE int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

// A short pause in a spinning loop. Arm's `yield` does nothing on a core with one thread, and `isb` does pause.
INLINE void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

INLINE unsigned event_count(struct event *event) { return atomic_load(&event->count); }

// Counts one more event, and wakes whoever sleeps on it.
INLINE void event_signal(struct event *event) {
    atomic_fetch_add(&event->count, 1);
    if (atomic_load(&event->sleepers)) wake_sleepers(&event->count);
}

// Waits until the count is no longer `seen`. A waiter first spins, then also yields its core to other threads, and
// sleeps only after a millisecond. That is longer than the waits within a step, or between a busy worker's steps.
INLINE void event_wait(struct event *event, unsigned seen) {
    enum { SPINS_BETWEEN_CLOCKS = 64, YIELD_NANOSECONDS = 50000, SLEEP_NANOSECONDS = 1000000 };
    int64_t start = 0;
    for (unsigned spins = 1; event_count(event) == seen; spins++) {
        cpu_relax();
        if (spins % SPINS_BETWEEN_CLOCKS) continue;
        const int64_t now = nanoseconds();
        if (!start) start = now;
        if (now - start >= SLEEP_NANOSECONDS) break;
        if (now - start >= YIELD_NANOSECONDS) sched_yield();
    }
    if (event_count(event) != seen) return;
    atomic_fetch_add(&event->sleepers, 1);
    while (event_count(event) == seen) sleep_unless_changed(&event->count, seen);
    atomic_fetch_sub(&event->sleepers, 1);
}
