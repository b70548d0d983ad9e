// Which forms of VNNI a processor with AVX2 may run.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// The registers that report the features. Each is 0 where the processor does not have it.
struct x86_features {
    uint32_t leaf7_ebx, leaf7_ecx, leaf7_1_eax;  // from CPUID
    uint32_t saved_state;                        // XCR0: the registers that the operating system keeps
};

struct x86_features read_x86_features(void);

static inline bool has_bits(uint32_t word, uint32_t bits) { return (word & bits) == bits; }

static inline bool has_avx_vnni(struct x86_features x) {
    const uint32_t vnni = 1u << 4;
    const uint32_t ymm_state = 0x06;
    return has_bits(x.leaf7_1_eax, vnni) && has_bits(x.saved_state, ymm_state);
}

static inline bool has_avx512_vnni(struct x86_features x) {
    const uint32_t foundation = 1u << 16;
    const uint32_t doublewords = 1u << 17;
    const uint32_t bytes = 1u << 30;
    const uint32_t vector_lengths = 1u << 31;
    const uint32_t vnni = 1u << 11;
    const uint32_t zmm_state = 0xe6;
    return has_bits(x.leaf7_ebx, foundation | doublewords | bytes | vector_lengths) && has_bits(x.leaf7_ecx, vnni) &&
           has_bits(x.saved_state, zmm_state);
}
