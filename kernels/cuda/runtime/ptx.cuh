// All the inline PTX. The emulator has its own version of each function here, and runs everything else as it stands.
//
// The matrix products add A [16, k] · B [k, 8] to C [16, 8], each spread over a warp. With g = lane / 4, t = lane % 4,
// and n values to a register (4 bytes or 2 halves):
//
//     a[i]  row g + 8 (i % 2), columns n t + 4 n (i / 2) onwards
//     b[i]  column g, rows n t + 4 n i onwards
//     c[i]  row g + 8 (i / 2), column 2 t + i % 2
#ifndef CUDA_EMULATOR

INLINE float float_from_half(u16 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

INLINE u16 half_from_float(float value) {
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

INLINE void prefetch_line(const void *address) { asm volatile("prefetch.global.L2 [%0];" : : "l"(address)); }

// Starts a copy from global to shared memory. Before sm_80 it is an ordinary load and store.
INLINE void copy_async(uint4 *to_shared, const uint4 *from_global) {
#if __CUDA_ARCH__ >= 800
    const u32 address = (u32)__cvta_generic_to_shared(to_shared);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(address), "l"(from_global) : "memory");
#else
    *to_shared = *from_global;
#endif
}

// Waits for this thread's own copies. Other threads may read them after a barrier.
INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" : : : "memory");
#endif
}

// Loads past L1, which may be stale, what another block has published with `is_last_to_arrive`.
INLINE float load_published(const float *address) {
    float value;
    asm volatile("ld.global.cg.f32 %0, [%1];" : "=f"(value) : "l"(address) : "memory");
    return value;
}

INLINE float4 load_published(const float4 *address) {
    float4 four;
    asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
                 : "l"(address)
                 : "memory");
    return four;
}

// C += A · B for signed bytes, with k = 16.
INLINE void mma_bytes_16(int (&c)[4], u32 a0, u32 a1, u32 b) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
                 : "r"(a0), "r"(a1), "r"(b));
#else
    UNROLL for (int half = 0; half < 2; half++)
        asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                     : "+r"(c[2 * half]), "+r"(c[2 * half + 1])
                     : "r"(half ? a1 : a0), "r"(b));
#endif
}

// C += A · B for signed bytes, with k = 32.
INLINE void mma_bytes_32(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    mma_bytes_16(c, a[0], a[1], b0);
    mma_bytes_16(c, a[2], a[3], b1);
#endif
}

// C += A · B for halves, with k = 16, summed as floats.
INLINE void mma_halves(float (&c)[4], const uint4 &a, u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else
    UNROLL for (int half = 0; half < 2; half++)
        asm volatile(
            "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(half ? a.z : a.x), "r"(half ? a.w : a.y), "r"(half ? b1 : b0));
#endif
}

#endif
