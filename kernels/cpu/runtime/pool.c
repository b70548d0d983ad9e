// Each thread is dealt a run of a loop's indices. It takes them one at a time from the front, so that it reads
// memory in one stream, and then takes from the back of the others' runs. A loop ends when its indices are done,
// not when every thread has come by, so a thread that is asleep or descheduled holds up nobody.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "runtime/device.h"

// Longer than the gaps within a step, and short enough to hand the core to the daemon between steps.
enum { SPIN_NANOSECONDS = 60000, STACK_BYTES = 2 << 20 };

struct member {
    _Alignas(CACHE_LINE) _Atomic uint64_t run;  // first index | end << 32
    struct pool *pool;
    pthread_t thread;
};

struct pool {
    // Read only by a thread that has taken an index, which keeps its loop from ending.
    pool_task *task;
    const void *context;
    int threads, started;
    _Alignas(CACHE_LINE) atomic_int unfinished;
    _Alignas(CACHE_LINE) atomic_uint loops;  // how many have begun
    atomic_int sleepers;
    atomic_bool stopping;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct member members[];
};

static int take(struct member *member, bool from_front) {
    uint64_t run = atomic_load(&member->run);
    while ((uint32_t)run < run >> 32)
        if (atomic_compare_exchange_weak(&member->run, &run, from_front ? run + 1 : run - (1ull << 32)))
            return from_front ? (int)(uint32_t)run : (int)(run >> 32) - 1;
    return -1;
}

static void wake(struct pool *pool) {
    if (!atomic_load(&pool->sleepers)) return;
    pthread_mutex_lock(&pool->lock);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->changed);
}

// True if this thread finished the loop.
static bool work(struct pool *pool, int self) {
    int done = 0;
    for (int step = 0; step < pool->threads; step++) {
        struct member *member = &pool->members[(self + step) % pool->threads];
        for (int index; (index = take(member, step == 0)) >= 0; done++) pool->task(pool->context, index);
    }
    return done && atomic_fetch_sub(&pool->unfinished, done) == done;
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

INLINE void wait_until(struct pool *pool, bool (*ready)(struct pool *, unsigned), unsigned seen) {
    int64_t deadline = 0;
    for (int spins = 1; !ready(pool, seen); spins++) {
        relax();
        if (spins % 64) continue;
        if (!deadline) deadline = nanoseconds() + SPIN_NANOSECONDS;
        if (nanoseconds() < deadline) continue;
        pthread_mutex_lock(&pool->lock);
        atomic_fetch_add(&pool->sleepers, 1);
        while (!ready(pool, seen)) pthread_cond_wait(&pool->changed, &pool->lock);
        atomic_fetch_sub(&pool->sleepers, 1);
        pthread_mutex_unlock(&pool->lock);
    }
}

static bool has_new_loop(struct pool *pool, unsigned seen) { return atomic_load(&pool->loops) != seen; }

static bool is_finished(struct pool *pool, unsigned seen) {
    (void)seen;
    return !atomic_load(&pool->unfinished);
}

static void *serve(void *argument) {
    struct member *member = argument;
    struct pool *pool = member->pool;
    for (;;) {
        unsigned seen = atomic_load(&pool->loops);
        if (atomic_load(&pool->stopping)) return NULL;
        if (work(pool, member - pool->members)) wake(pool);
        wait_until(pool, has_new_loop, seen);
    }
}

void pool_for(struct pool *pool, int count, pool_task *task, const void *context) {
    if (count <= 1 || pool->threads == 1) {
        for (int index = 0; index < count; index++) task(context, index);
        return;
    }
    pool->task = task;
    pool->context = context;
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    for (uint64_t i = 0, threads = pool->threads; i < threads; i++) {
        uint64_t first = count * i / threads, end = count * (i + 1) / threads;
        atomic_store_explicit(&pool->members[i].run, first | end << 32, memory_order_release);
    }
    atomic_fetch_add(&pool->loops, 1);
    wake(pool);
    if (!work(pool, 0)) wait_until(pool, is_finished, 0);
}

struct pool *pool_start(int threads) {
    size_t bytes = sizeof(struct pool) + threads * sizeof(struct member);
    struct pool *pool = aligned_alloc(CACHE_LINE, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->threads = threads;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->changed, NULL);

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    // Threads inherit this mask, which leaves signals to the threads that Python knows.
    sigset_t blocked, previous;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGINT);
    sigaddset(&blocked, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &blocked, &previous);
    for (pool->started = 1; pool->started < threads; pool->started++) {
        struct member *member = &pool->members[pool->started];
        member->pool = pool;
        if (pthread_create(&member->thread, &attributes, serve, member)) break;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);

    if (pool->started == threads) return pool;
    pool_stop(pool);
    return NULL;
}

void pool_stop(struct pool *pool) {
    atomic_store(&pool->stopping, true);
    atomic_fetch_add(&pool->loops, 1);
    wake(pool);
    for (int i = 1; i < pool->started; i++) pthread_join(pool->members[i].thread, NULL);
    pthread_cond_destroy(&pool->changed);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
