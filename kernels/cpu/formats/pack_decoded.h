// Moves the formats of decoded.h from a GGUF file's order into that of a strip, and reads single rows back out.
#pragma once

#include "formats/decoded.h"
#include "simd/half.h"

// One row's block of a format with a codebook, with every number in a field of its own.
struct coded_block {
    uint16_t d, indices[2 * MAX_PAIRS];
    uint8_t scales[16];
    uint8_t signs[PANEL_COLUMNS / 8];  // a bit for each column, the first lowest. In IQ1 it is the sign of the offset
};

// Field `index` of a little-endian string of fields that are `bits` wide. `bits` is at most 9.
INLINE unsigned bits_at(const uint8_t *bytes, int bits, int index) {
    const int first = index * bits;
    const unsigned two = bytes[first / 8] | (first % 8 + bits > 8 ? bytes[first / 8 + 1] << 8 : 0);
    return two >> first % 8 & ((1u << bits) - 1);
}

// Reads group g of 8 columns of unit u. A scale is read once for each of the groups that share it.
INLINE void read_group(enum format format, const uint8_t *in, int u, int g, struct coded_block *out) {
    const int i = 4 * u + g;
    const uint8_t *rest = in + 2;
    switch (format) {
    case IQ2_XXS:
        out->indices[i] = rest[8 * u + g];
        out->signs[i] = bits_at(rest + 8 * u + 4, 7, g);
        out->scales[u] = rest[8 * u + 7] >> 4;
        break;
    case IQ2_XS:
        out->indices[i] = bits_at(rest + 2 * i, 9, 0);
        out->signs[i] = rest[2 * i + 1] >> 1;
        out->scales[i / 2] = bits_at(rest + 64, 4, i / 2);
        break;
    case IQ2_S:
        out->indices[i] = rest[i] | bits_at(rest + 64, 2, i) << 8;
        out->signs[i] = rest[32 + i];
        out->scales[i / 2] = bits_at(rest + 72, 4, i / 2);
        break;
    case IQ3_XXS:
        for (int k = 2 * i; k < 2 * i + 2; k++) out->indices[k] = rest[k];
        out->signs[i] = bits_at(rest + 64 + 4 * u, 7, g);
        out->scales[u] = rest[64 + 4 * u + 3] >> 4;
        break;
    case IQ3_S:
        for (int k = 2 * i; k < 2 * i + 2; k++) out->indices[k] = rest[k] | bits_at(rest + 64, 1, k) << 8;
        out->signs[i] = rest[72 + i];
        out->scales[u] = bits_at(rest + 104, 4, u);
        break;
    case IQ1_S:
        out->indices[i] = rest[i] | bits_at(rest + 32 + 2 * u, 3, g) << 8;
        out->signs[i] = rest[32 + 2 * u + 1] >> 7 ? 0xff : 0;
        out->scales[u] = bits_at(rest + 32 + 2 * u, 3, 4);
        break;
    case IQ1_M:
        out->indices[i] = in[i] | (bits_at(in + 32, 4, i) & 7) << 8;
        out->signs[i] = bits_at(in + 32, 4, i) >> 3 ? 0xff : 0;
        out->scales[i / 2] = bits_at(in + 48 + i / 8 * 2, 3, i / 2 % 4);
        break;
    default: break;
    }
}

INLINE void read_coded_block(enum format format, const uint8_t *in, struct coded_block *out) {
    if (format == IQ1_M) out->d = in[49] >> 4 | (in[51] & 0xf0) | in[53] >> 4 << 8 | in[55] >> 4 << 12;
    else memcpy(&out->d, in, 2);
    for (int u = 0; u < PANEL_UNITS; u++)
        UNROLL for (int g = 0; g < 4; g++) read_group(format, in, u, g, out);
}

INLINE void put_word(struct layout layout, uint8_t *block, int index, int row, uint32_t word) {
    *(uint32_t *)(block + word_offset(layout, index, row)) |= word;
}

INLINE void put_indices(struct layout layout, const struct coded_block *in, uint8_t *out, int row) {
    const int apart = 8 / layout.entry_columns;
    for (int pair = 0; pair < pair_count(layout); pair++) {
        const uint16_t *first = in->indices + pair / apart * 2 * apart + pair % apart;
        const uint32_t both = first[0] | (uint32_t)first[apart] << 16;
        put_word(layout, out, pair / 2, row, (both & EVEN_BYTES) << pair % 2 * 8);
        UNROLL for (int bit = 8; bit < layout.index_bits; bit++)
            put_word(layout, out, high_word(layout, bit, pair), row, (both >> bit & 0x00010001) << pair % PLANE_PAIRS);
    }
}

INLINE void put_signs(struct layout layout, const struct coded_block *in, uint8_t *out, int row) {
    uint32_t words[UNIT_GROUPS] = {0};
    for (int u = 0; u < PANEL_UNITS; u++)
        UNROLL for (int g = 0; g < UNIT_GROUPS; g++) {
            const uint8_t *two = in->signs + 4 * u + g / 4 * 2;
            const uint32_t even = two[0] | two[1] << 16;
            const uint32_t all = even | even << 7;
            words[g] |= (all >> g % 4 * 2 & 0x01010101) << u;
        }
    int next = first_sign_word(layout);
    UNROLL for (int g = 0; g < UNIT_GROUPS; g++)
        if (layout.sign_bytes == COLUMN_SIGNS || (layout.sign_bytes == PARITY_SIGNS && g % 4 < 3))
            put_word(layout, out, next++, row, words[g]);
    if (layout.sign_bytes == UNIT_SIGNS) out[byte_offset(single_byte_count(layout) - 1, row)] = (uint8_t)words[0];
    else if (layout.sign_bytes != COLUMN_SIGNS)
        put_word(layout, out, next, row, (words[3] & EVEN_BYTES) | (words[7] & EVEN_BYTES) << 8);
}

// Puts a row's block from a file into a strip's, which starts as zeros.
INLINE void pack_decoded(enum format format, const uint8_t *in, uint8_t *out, int row) {
    const struct layout layout = layout_of(format);
    if (!layout.index_bits) {
        for (int i = 0; i < TERNARY_BYTES / 4; i++) memcpy(out + word_offset(layout, i, row), in + 4 * i, 4);
        memcpy(out + 2 * row, in + TERNARY_BYTES, 2);
        return;
    }
    struct coded_block block;
    read_coded_block(format, in, &block);
    memcpy(out + 2 * row, &block.d, 2);
    uint64_t scales = 0;
    for (int i = 0; i < scale_count(layout); i++) scales |= (uint64_t)block.scales[i] << i * layout.subscale_low_bits;
    for (int i = 0; i < row_scale_bytes(layout) - 2; i++) out[byte_offset(i, row)] = (uint8_t)(scales >> 8 * i);
    put_indices(layout, &block, out, row);
    put_signs(layout, &block, out, row);
}

// The weights of one row of a strip's block.
static void dequantise_decoded(const struct matrix *matrix, const uint8_t *in, int row, float *out) {
    const struct layout layout = layout_of(matrix->format);
    vbytes quants[PANEL_UNITS][UNIT_GROUPS * HALVES];
    vint scales[2 * PANEL_UNITS][HALVES];
    decode_any_block(matrix, in, 0, quants, scales);
    uint8_t levels[PANEL_COLUMNS];  // Two halves of four bytes a lane lie end to end, and so are [row][4].
    for (int i = 0; i < PANEL_COLUMNS / 4; i++)
        memcpy(levels + 4 * i, (uint8_t *)quants + 4 * (i * STRIP_ROWS + row), 4);
    if (layout.index_bits) pair_columns(8, levels, true);
    const float d = float_from_half(((const uint16_t *)in)[row]) / (1 << layout.d_shift);
    for (int group = 0; group < scale_count(layout); group++) {
        const float scale = d * ((const int32_t *)scales[group])[row];
        for (int i = group * layout.subblock_columns; i < (group + 1) * layout.subblock_columns; i++)
            out[i] = scale * (levels[i] - DECODED_ZERO);
    }
}
