// This machine's memory bandwidth and AVX2 int8 peak, on every core:
//     cc -O2 -mavx2 -fopenmp benchmarks/peaks.c -o /tmp/peaks && /tmp/peaks
#include <immintrin.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { BYTES = 1 << 30, MOST_AHEAD = 128, TRIES = 9, SUMS = 8, ROUNDS = 1 << 24 };

static int ahead;  // vectors

static void read_all(const __m256i *data) {
#pragma omp parallel
    {
        __m256i sum = _mm256_setzero_si256();
#pragma omp for schedule(static)
        for (long i = 0; i < BYTES / 32 - MOST_AHEAD; i += 2) {
            __builtin_prefetch(data + i + ahead);
            sum = _mm256_add_epi32(sum, _mm256_add_epi32(data[i], data[i + 1]));
        }
        __asm__ volatile("" : : "x"(sum));
    }
}

// 32 products for each instruction, and nothing else but adding them up.
static void multiply(const __m256i *data) {
#pragma omp parallel
    {
        __m256i sums[SUMS] = {0}, a = data[0], b = data[1];
        for (int round = 0; round < ROUNDS; round++)
#pragma GCC unroll 8
            for (int i = 0; i < SUMS; i++) {
                __asm__ volatile("" : "+x"(a));
                sums[i] = _mm256_add_epi16(sums[i], _mm256_maddubs_epi16(a, b));
            }
        for (int i = 0; i < SUMS; i++) __asm__ volatile("" : : "x"(sums[i]));
    }
}

static double best_seconds(void (*work)(const __m256i *), const __m256i *data) {
    double best = 1e9;
    for (int i = 0; i < TRIES; i++) {
        const double start = omp_get_wtime();
        work(data);
        const double seconds = omp_get_wtime() - start;
        best = seconds < best ? seconds : best;
    }
    return best;
}

int main(void) {
    void *data = aligned_alloc(1 << 21, BYTES);
    if (!data) return 1;
    madvise(data, BYTES, MADV_HUGEPAGE);
    memset(data, 1, BYTES);
    double least = 1e9;
    for (ahead = 0; ahead <= MOST_AHEAD; ahead += 8) {
        const double seconds = best_seconds(read_all, data);
        least = seconds < least ? seconds : least;
    }
    printf("Reading: %.1f GB/s\n", BYTES / least / 1e9);
    printf("int8: %.0f G products/s\n", 32.0 * SUMS * ROUNDS * omp_get_max_threads() / best_seconds(multiply, data) / 1e9);
}
