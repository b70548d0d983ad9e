// Prints how often the threads of a pool look at a range of indices in one loop, on average: count_looks THREADS
//
// The loop has a task for each thread, and none ends until all have begun. So every thread takes part.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

// Ranges are the pool's only atomics of 64 bits.
static atomic_long looks;
#undef atomic_load
#define atomic_load(word) \
    (atomic_fetch_add(&looks, sizeof *(word) == 8), atomic_load_explicit(word, memory_order_seq_cst))

#include "runtime/pool.c"

enum { LOOPS = 20 };

static void meet(const void *barrier, int index) {
    (void)index;
    pthread_barrier_wait((pthread_barrier_t *)barrier);
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    const int threads = atoi(argv[1]);
    pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, NULL, threads);
    struct pool *pool = pool_start(threads);
    for (int loop = 0; loop < LOOPS; loop++) pool_for(pool, threads, meet, &barrier);
    pool_stop(pool);
    printf("%ld\n", looks / LOOPS);
    return 0;
}
