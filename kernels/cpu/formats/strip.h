// How weights lie in memory. They take exactly as many bytes as in the file, but in another order.
//
// A matrix is a series of strips, each a group of its rows, and the last is padded with zeros. A strip has two halves,
// each of as many rows as a vector has lanes. So a row's sum stays in a lane of its own, and the order of its terms
// cannot depend on the batch. layout.h defines quant, unit, d, min, s and m.
//
// A strip of floats is [column][row].
//
// A quantised strip is a series of blocks of 32 or 256 columns. A block is its scales, and then a unit for each
// 32 columns. A unit is 16 vectors of quants: vector 2g + h has columns 4g to 4g + 3 of half h's rows.
//
// Quants of fewer than 8 bits share bytes: the unit is a plane of their low bits and then a plane of their high
// bits. In a plane of n-bit fields, vector v is field v % (8 / n) of the bytes of stored vector v / (8 / n).
//
// With 6 low bits there is one plane, in which each four vectors of a half are stored in three: a, b and c, as
// [3][half]. The first three are the low six bits of those bytes. The fourth is the low six bits of each byte of
// a >> 6 ^ b >> 4 ^ c >> 2, where the shifts are of 32-bit lanes. The top two bits of the bytes of a, b and c are
// chosen to make that so. Four vectors are thus unpacked in 9 instructions, where two planes would take 17.
//
// The scales are d [row], then min [row], both float16, and then every s followed by every m. The s and m are laid
// out as quants are, with numbers 4i to 4i + 3 in vector 2i + h.
//
// decoded.h describes the blocks of its own formats.
#pragma once

#include "formats/layout.h"
#include "simd/traits.h"

enum { HALVES = 2, STRIP_ROWS = HALVES * LANES, UNIT_GROUPS = UNIT_COLUMNS / 4, FACTOR_BYTES = 2 * STRIP_ROWS };
_Static_assert(MAX_STRIP_ROWS % STRIP_ROWS == 0, "a matrix must have room for whole strips");

// Offsets and sizes within a strip, in bytes.
INLINE int subscale_offset(struct layout layout) { return STRIP_ROWS * row_factor_bytes(layout); }
INLINE int scale_bytes(struct layout layout) { return STRIP_ROWS * row_scale_bytes(layout); }
INLINE int unit_bytes(struct layout layout) {
    return STRIP_ROWS * UNIT_COLUMNS * (layout.low_bits + layout.high_bits) / 8;
}
INLINE int block_bytes(struct layout layout) { return STRIP_ROWS * row_block_bytes(layout); }
INLINE size_t strip_bytes(struct layout layout, int columns) { return STRIP_ROWS * row_bytes(layout, columns); }

// Where stored vector a lies in a plane of 6-bit numbers, for any of its four vectors. b and c are each a step further.
enum { SIX_BIT_STEP = HALVES * VECTOR_BYTES };
INLINE int six_bit_offset(int vector) {
    return vector / (4 * HALVES) * 3 * SIX_BIT_STEP + vector % HALVES * VECTOR_BYTES;
}

// A unit's share of its block, scales included.
INLINE int bytes_per_unit(struct layout layout) { return block_bytes(layout) * UNIT_COLUMNS / layout.columns; }

INLINE uint8_t *strip_of(const struct matrix *matrix, int strip) {
    return matrix->data + strip * strip_bytes(layout_of(matrix->format), matrix->columns);
}

// Whether products are added up in two 16-bit sums a lane.
INLINE bool has_pair_sums(struct layout layout) { return PAIR_SUMS && !layout.needs_32bit_sums; }

// Whether a panel's columns are first reordered by `pair_columns`, in the weights and the activations alike.
INLINE bool pairs_columns(struct layout layout) { return PAIR_SUMS && sums_panels(layout) && !layout.is_decoded; }

// Interleaves each two groups of columns, two columns at a time: a0 a1 b0 b1 a2 a3 b2 b3 ...
// With two 16-bit sums in a lane, this gives each sum the columns of one s, and one instruction then scales both.
INLINE void pair_columns(int group_columns, void *panel, bool undo) {
    const int words = group_columns / 2;
    uint16_t in[PANEL_COLUMNS / 2], out[PANEL_COLUMNS / 2];
    memcpy(in, panel, sizeof in);
    UNROLL for (int first = 0; first < PANEL_COLUMNS / 2; first += 2 * words)
        for (int i = 0; i < words; i++)
            for (int group = 0; group < 2; group++) {
                const int plain = first + group * words + i;
                const int paired = first + 2 * i + group;
                out[undo ? plain : paired] = in[undo ? paired : plain];
            }
    memcpy(panel, out, sizeof out);
}
