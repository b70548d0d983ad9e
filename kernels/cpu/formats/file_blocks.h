// Reads quantised blocks as a GGUF file holds them. pack_decoded.h reads IQ1, IQ2, IQ3 and TQ1_0.
#pragma once

#include "formats/layout.h"

// One row's block, with every number in a byte of its own.
struct row_block {
    uint8_t quants[PANEL_COLUMNS];
    uint8_t subscales[32];  // every s, and then every m
    uint16_t d, min;
};

// Unpacks bit fields, and ORs them into `quants` at bit `at`. `count` bytes hold 8 / bits runs of `count` fields, the
// first run in their lowest bits.
INLINE void unpack_fields(uint8_t *restrict quants, const uint8_t *restrict bytes, int count, int bits, int at) {
    UNROLL for (int run = 0; run < 8 / bits; run++)
        for (int i = 0; i < count; i++) quants[run * count + i] |= (bytes[i] >> run * bits & ((1 << bits) - 1)) << at;
}

// Where a block keeps its d.
INLINE int d_offset(enum format format) {
    return format == Q2_K ? 80 : format == Q3_K ? 108 : format == Q6_K ? 208 : format == TQ2_0 ? 64 : 0;
}

// Unpacks one block of a file.
INLINE void read_block(enum format format, const uint8_t *in, struct row_block *out) {
    const struct layout layout = layout_of(format);
    const uint8_t *d = in + d_offset(format);
    const uint8_t *rest = in + (layout.has_exponent ? 1 : layout.has_min ? 4 : 2);  // past d and min, if they lead
    memset(out->quants, 0, layout.columns);
    memset(out->subscales, 0, subscale_count(layout));
    memcpy(&out->d, d, 2);
    if (layout.has_min) memcpy(&out->min, d + 2, 2);
    switch (format) {
    case Q8_0: memcpy(out->quants, rest, 32); break;
    case Q4_0:
    case Q4_1:
    case IQ4_NL:
    case MXFP4: unpack_fields(out->quants, rest, 16, 4, 0); break;
    case Q5_0:
    case Q5_1:
        for (int i = 0; i < 4; i++) unpack_fields(out->quants + 8 * i, rest + i, 1, 1, 4);
        unpack_fields(out->quants, rest + 4, 16, 4, 0);
        break;
    case Q2_K:
        unpack_fields(out->subscales, in, 16, 4, 0);
        for (int i = 0; i < 2; i++) unpack_fields(out->quants + 128 * i, in + 16 + 32 * i, 32, 2, 0);
        break;
    case TQ2_0:
        for (int i = 0; i < 2; i++) unpack_fields(out->quants + 128 * i, in + 32 * i, 32, 2, 0);
        break;
    case Q3_K:
        unpack_fields(out->quants, in, 32, 1, 2);
        for (int i = 0; i < 2; i++) unpack_fields(out->quants + 128 * i, in + 32 + 32 * i, 32, 2, 0);
        unpack_fields(out->subscales, in + 96, 8, 4, 0);
        unpack_fields(out->subscales, in + 104, 4, 2, 4);
        break;
    case Q4_K:
    case Q5_K:
        for (int i = 0; i < 4; i++) {
            uint8_t scale = in[4 + i];
            uint8_t min = in[8 + i];
            uint8_t later = in[12 + i];
            out->subscales[i] = scale & 63;
            out->subscales[4 + i] = scale >> 6 << 4 | (later & 15);
            out->subscales[8 + i] = min & 63;
            out->subscales[12 + i] = min >> 6 << 4 | later >> 4;
            unpack_fields(out->quants + 64 * i, in + (format == Q5_K ? 48 : 16) + 32 * i, 32, 4, 0);
        }
        if (format == Q5_K) unpack_fields(out->quants, in + 16, 32, 1, 4);
        break;
    case Q6_K:
        for (int i = 0; i < 2; i++) {
            unpack_fields(out->quants + 128 * i, in + 64 * i, 64, 4, 0);
            unpack_fields(out->quants + 128 * i, in + 128 + 32 * i, 32, 2, 4);
        }
        memcpy(out->subscales, in + 192, 16);
        break;
    case IQ4_XS:
        for (int i = 0; i < 8; i++) {
            out->subscales[i] = (in[4 + i / 2] >> i % 2 * 4 & 15) | (in[2 + i / 4] >> i % 4 * 2 & 3) << 4;
            unpack_fields(out->quants + 32 * i, in + 8 + 16 * i, 16, 4, 0);
        }
        break;
    default: break;
    }
}
