// This machine's memory bandwidth, and its peaks of int8 and of float products, on every core of an x86-64:
//     cc -O2 -march=native -fopenmp benchmarks/peaks.c -o /tmp/peaks && /tmp/peaks
#include <immintrin.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#if defined(__AVX512VNNI__)
typedef __m512i vector;
#define ADD_BYTE_PRODUCTS(sum, a, b) __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
typedef __m256i vector;
#define ADD_BYTE_PRODUCTS(sum, a, b) \
    __asm__ volatile("vpmaddubsw %2, %1, %%ymm15; vpaddw %%ymm15, %0, %0" : "+x"(sum) : "x"(a), "x"(b) : "xmm15")
#endif
#define ADD_FLOAT_PRODUCTS(sum, a, b) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))

enum { BYTES = 1 << 30, LINE_VECTORS = 64 / sizeof(vector), MOST_AHEAD = 16384, TRIES = 9, SUMS = 12, ROUNDS = 1 << 24 };

static int ahead;  // bytes

static void read_all(const vector *data) {
#pragma omp parallel
    {
        vector sum = {0};
#pragma omp for schedule(static)
        for (long i = 0; i < (BYTES - MOST_AHEAD) / (long)sizeof(vector); i += LINE_VECTORS) {
            __builtin_prefetch((const char *)(data + i) + ahead);
            for (int j = 0; j < LINE_VECTORS; j++) sum += data[i + j];
        }
        __asm__ volatile("" : : "v"(sum));
    }
}

// Defines a function that does nothing but add up products.
#define DEFINE_PEAK(name, add_products)                                                          \
    static void name(const vector *data) {                                                       \
        _Pragma("omp parallel") {                                                                \
            vector sums[SUMS] = {0}, a = data[0], b = {0};                                       \
            for (int round = 0; round < ROUNDS; round++)                                         \
                _Pragma("GCC unroll 12") for (int i = 0; i < SUMS; i++) add_products(sums[i], a, b); \
        }                                                                                        \
    }
DEFINE_PEAK(multiply_bytes, ADD_BYTE_PRODUCTS)
DEFINE_PEAK(multiply_floats, ADD_FLOAT_PRODUCTS)

static double best_seconds(void (*work)(const vector *), const vector *data) {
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
    for (ahead = 256; ahead <= MOST_AHEAD; ahead *= 2) {
        const double seconds = best_seconds(read_all, data);
        least = seconds < least ? seconds : least;
    }
    const double giga_bytes = 1e-9 * sizeof(vector) * SUMS * ROUNDS * omp_get_max_threads();
    printf("Reading: %.1f GB/s\n", BYTES / least / 1e9);
    printf("int8: %.0f G products/s\n", giga_bytes / best_seconds(multiply_bytes, data));
    printf("float32: %.0f G products/s\n", giga_bytes / sizeof(float) / best_seconds(multiply_floats, data));
}
