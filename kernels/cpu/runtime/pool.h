// A pool of threads that run one loop at a time.
#pragma once

typedef void pool_task(const void *context, int index);

// Starts a pool. The caller of pool_for counts as one of the `threads`. NULL if the other threads cannot start.
struct pool *pool_start(int threads);
void pool_stop(struct pool *pool);

// Runs later loops on at most this many threads. Call it between loops.
void pool_limit(struct pool *pool, int threads);

// Calls task(context, i) for each i below count, on any of the threads, and returns when all have returned.
void pool_for(struct pool *pool, int count, pool_task *task, const void *context);
