// Each thread is dealt a run of a loop's indices. It takes them one at a time from the front, so that it reads
// memory in one stream, and then steals from the back of its neighbours' runs. A loop ends when its indices are done,
// not when every thread has come by, so it waits for a descheduled thread only if that one has taken an index.
//
// A thread gives up after a few empty runs in a row, so stealing costs O(threads) a loop, and not their square.
// The caller looks at every run, so no index is missed.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "runtime/event.h"
#include "runtime/pool.h"

enum { EMPTY_RUNS_TRIED = 4, STACK_BYTES = 2 << 20 };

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
    atomic_bool stopping;
    _Alignas(CACHE_LINE) atomic_int unfinished;
    struct event loop_began, loop_ended;
    struct member members[];
};

// A run's first or last index, or -1 if it is empty.
static int take(struct member *member, bool from_front) {
    uint64_t run = atomic_load(&member->run);
    while ((uint32_t)run < run >> 32)
        if (atomic_compare_exchange_weak(&member->run, &run, from_front ? run + 1 : run - (1ull << 32)))
            return from_front ? (int)(uint32_t)run : (int)(run >> 32) - 1;
    return -1;
}

// Empties a thread's own run and then those after it, until `patience` in a row had nothing to take.
// True if this thread finished the loop.
static bool work(struct pool *pool, int self, int patience) {
    int done = 0;
    for (int step = 0, empty_runs = 0; step < pool->threads && empty_runs < patience; step++) {
        struct member *member = &pool->members[(self + step) % pool->threads];
        const int done_before = done;
        for (int index; (index = take(member, step == 0)) >= 0; done++) pool->task(pool->context, index);
        empty_runs = done > done_before ? 0 : empty_runs + 1;
    }
    return done && atomic_fetch_sub(&pool->unfinished, done) == done;
}

static void *serve(void *argument) {
    struct member *member = argument;
    struct pool *pool = member->pool;
    for (;;) {
        const unsigned seen = event_count(&pool->loop_began);
        if (atomic_load(&pool->stopping)) return NULL;
        if (work(pool, member - pool->members, EMPTY_RUNS_TRIED)) announce(&pool->loop_ended);
        await_event(&pool->loop_began, seen);
    }
}

void pool_for(struct pool *pool, int count, pool_task *task, const void *context) {
    if (count <= 1 || pool->threads == 1) {
        for (int index = 0; index < count; index++) task(context, index);
        return;
    }
    const unsigned seen = event_count(&pool->loop_ended);
    pool->task = task;
    pool->context = context;
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    // Rounding up gives the caller the first index, even of a loop that has fewer than the pool has threads.
    for (uint64_t i = 0, threads = pool->threads; i < threads; i++) {
        const uint64_t first = (count * i + threads - 1) / threads, end = (count * (i + 1) + threads - 1) / threads;
        atomic_store_explicit(&pool->members[i].run, first | end << 32, memory_order_release);
    }
    announce(&pool->loop_began);
    if (!work(pool, 0, pool->threads)) await_event(&pool->loop_ended, seen);
}

struct pool *pool_start(int threads) {
    size_t bytes = sizeof(struct pool) + threads * sizeof(struct member);
    struct pool *pool = aligned_alloc(CACHE_LINE, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->threads = threads;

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
    announce(&pool->loop_began);
    for (int i = 1; i < pool->started; i++) pthread_join(pool->members[i].thread, NULL);
    free(pool);
}
