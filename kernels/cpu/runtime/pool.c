// A work-stealing pool of threads, which run one parallel loop at a time.
//
// Each thread gets a range of a loop's indices. It takes them one at a time from the front, so that it reads memory in
// one stream, and then steals from the back of its neighbours' ranges. A loop ends when its indices are done, not when
// every thread has arrived, so it waits for a descheduled thread only if that one has taken an index.
//
// A thread gives up after a few empty ranges in a row, so stealing costs O(threads) a loop, and not their square.
// The caller looks at every range, so no index is missed.
//
// Only the first `active` threads get ranges. The others sleep, and leave their cores to other processes.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "runtime/event.h"
#include "runtime/pool.h"

enum { MAX_EMPTY_RANGES = 4, STACK_BYTES = 2 << 20 };

// One thread, with the indices of its range that nobody has taken yet. Thread 0 is the caller of pool_for.
struct pool_thread {
    _Alignas(CACHE_LINE) _Atomic uint64_t range;  // first index | end << 32
    struct pool *pool;
    pthread_t thread;
};

struct pool {
    // A thread reads these two only after taking an index, and the loop cannot end until that index's task is done.
    pool_task *task;
    const void *context;
    int threads, started;
    atomic_int active;
    atomic_bool stopping;
    _Alignas(CACHE_LINE) atomic_int unfinished;
    struct event loop_began, loop_ended, active_changed;
    struct pool_thread workers[];
};

// Removes and returns a range's first or last index, or -1 if it is empty.
static int take_index(struct pool_thread *worker, bool from_front) {
    uint64_t range = atomic_load(&worker->range);
    while ((uint32_t)range < range >> 32)
        if (atomic_compare_exchange_weak(&worker->range, &range, from_front ? range + 1 : range - (1ull << 32)))
            return from_front ? (int)(uint32_t)range : (int)(range >> 32) - 1;
    return -1;
}

// Runs the tasks of a thread's own range, and then steals from the following threads' ranges, until `max_empty_ranges`
// in a row had nothing to take. True if this thread finished the loop.
static bool run_tasks(struct pool *pool, int self, int max_empty_ranges) {
    int done = 0;
    for (int step = 0, empty_ranges = 0; step < pool->threads && empty_ranges < max_empty_ranges; step++) {
        struct pool_thread *worker = &pool->workers[(self + step) % pool->threads];
        const int done_before = done;
        const bool is_own = step == 0;
        for (int index; (index = take_index(worker, is_own)) >= 0; done++) pool->task(pool->context, index);
        empty_ranges = done > done_before ? 0 : empty_ranges + 1;
    }
    return done && atomic_fetch_sub(&pool->unfinished, done) == done;
}

static void *thread_main(void *argument) {
    struct pool_thread *worker = argument;
    struct pool *pool = worker->pool;
    const int self = worker - pool->workers;
    for (;;) {
        const unsigned seen = event_count(&pool->loop_began), seen_changes = event_count(&pool->active_changed);
        if (atomic_load(&pool->stopping)) return NULL;
        if (self >= atomic_load(&pool->active)) {
            event_wait(&pool->active_changed, seen_changes);
            continue;
        }
        if (run_tasks(pool, self, MAX_EMPTY_RANGES)) event_signal(&pool->loop_ended);
        event_wait(&pool->loop_began, seen);
    }
}

void pool_for(struct pool *pool, int count, pool_task *task, const void *context) {
    const uint64_t threads = atomic_load_explicit(&pool->active, memory_order_relaxed);
    if (count <= 1 || threads == 1) {
        for (int index = 0; index < count; index++) task(context, index);
        return;
    }
    const unsigned seen = event_count(&pool->loop_ended);
    pool->task = task;
    pool->context = context;
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    // Rounding up gives the caller the first index, even of a loop that has fewer than the pool has threads.
    for (uint64_t i = 0; i < threads; i++) {
        const uint64_t first = (count * i + threads - 1) / threads;
        const uint64_t end = (count * (i + 1) + threads - 1) / threads;
        atomic_store_explicit(&pool->workers[i].range, first | end << 32, memory_order_release);
    }
    event_signal(&pool->loop_began);
    if (!run_tasks(pool, 0, pool->threads)) event_wait(&pool->loop_ended, seen);
}

void pool_limit(struct pool *pool, int threads) {
    atomic_store(&pool->active, threads < 1 ? 1 : threads < pool->threads ? threads : pool->threads);
    event_signal(&pool->active_changed);
}

struct pool *pool_start(int threads) {
    size_t bytes = sizeof(struct pool) + threads * sizeof(struct pool_thread);
    struct pool *pool = aligned_alloc(CACHE_LINE, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->threads = pool->active = threads;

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
        struct pool_thread *worker = &pool->workers[pool->started];
        worker->pool = pool;
        if (pthread_create(&worker->thread, &attributes, thread_main, worker)) break;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);

    if (pool->started == threads) return pool;
    pool_stop(pool);
    return NULL;
}

void pool_stop(struct pool *pool) {
    atomic_store(&pool->stopping, true);
    event_signal(&pool->active_changed);
    event_signal(&pool->loop_began);
    for (int i = 1; i < pool->started; i++) pthread_join(pool->workers[i].thread, NULL);
    free(pool);
}
