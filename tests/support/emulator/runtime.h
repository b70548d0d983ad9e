// What compiled kernels ask of the runtime. It is a library of its own, which no sanitizer instruments.
#pragma once
#pragma GCC visibility push(default)

namespace emulator {

struct Dimensions {
    unsigned x, y, z;
};

struct Words {
    unsigned word[4];
};

// These never change for one thread, so the compiler may ask once.
[[gnu::const]] unsigned thread_index();
[[gnu::const]] unsigned block_threads();
[[gnu::const]] Dimensions block_index();
[[gnu::const]] Dimensions grid_blocks();

// Each of these waits for the rest of the block or the warp, who must arrive from the same `line`.
enum Product { BYTES_16, BYTES_32, HALVES };
void barrier(int line);
unsigned long long shuffle(unsigned mask, unsigned long long value, int source_lane, int line);
Words multiply(Product product, Words a, unsigned b0, unsigned b1, Words c, int line);

void check_atomic(void *address, int size);
void check_prefetch(const void *address);

// cp.async of 16 bytes. A copy arrives as late as it may: when its thread waits for it.
void start_copy(void *to_shared, const void *from_global);
void finish_copies();

void fence();
void load_published(void *value, const void *address, int size);

}  // namespace emulator

#pragma GCC visibility pop
