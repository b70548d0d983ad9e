// How weights lie in memory. They take exactly as many bytes as in the file, but in another order.
//
// A matrix is a series of strips of 16 rows, the last filled out with zeros.
//
// A strip of floats is [column][16 rows].
//
// A quantised strip is a series of blocks of 32 or 256 columns. A block is its scales, and then a unit for each
// 32 columns. A unit is 16 vectors of 32 quants: vector 2g + h has columns 4g to 4g + 3 of rows 8h to 8h + 7, with
// each row in a 32-bit lane of its own. So a row's sum stays in its lane, and its order cannot depend on the batch.
//
// Quants narrower than a byte share one: the unit is a plane of their low bits and then a plane of their high
// bits. In a plane of n-bit fields, vector v is field v % (8 / n) of the bytes of stored vector v / (8 / n).
#pragma once

#include "device.h"

enum { STRIP_ROWS = 16, UNIT_COLUMNS = 32, PANEL_COLUMNS = 256, PANEL_UNITS = 8, VECTOR_BYTES = 32 };

#define EACH_FLOAT_FORMAT(X) X(F32) X(F16) X(BF16)
#define EACH_QUANTISED_FORMAT(X) X(Q8_0) X(Q4_0) X(Q5_0) X(Q4_K) X(Q5_K) X(Q6_K)

// Each kind starts with d, float16 [16 rows]. The small integers that follow are stored four to a row's lane.
enum scales {
    SCALES_NONE,   // floats
    SCALES_PLAIN,  // 32 columns: weight = d (q - zero)
    SCALES_BYTE,   // 256 columns: weight = d s (q - zero), with a signed byte s for each 16: [4][2 halves] vectors
    // 256 columns: weight = d s q - dmin m, with 6-bit s and m for each 32. After dmin come [3][2 halves] vectors,
    // whose low bits are s0-3, s4-7 and m0-3, and whose top two bits together are m4-7.
    SCALES_SIX_BIT,
};

struct layout {
    int low_bits, high_bits;  // of each weight
    enum scales scales;
    int zero;  // the quant that stands for 0. Eight-bit quants are signed instead
    int span;  // columns summed before a scale is applied: those that share it, or as many as fit 16-bit sums
};

INLINE struct layout layout_of(enum format format) {
    switch (format) {
    case Q8_0: return (struct layout){8, 0, SCALES_PLAIN, 0, 32};
    case Q4_0: return (struct layout){4, 0, SCALES_PLAIN, 8, 32};
    case Q5_0: return (struct layout){4, 1, SCALES_PLAIN, 16, 32};
    case Q4_K: return (struct layout){4, 0, SCALES_SIX_BIT, 0, 32};
    case Q5_K: return (struct layout){4, 1, SCALES_SIX_BIT, 0, 16};
    case Q6_K: return (struct layout){4, 2, SCALES_BYTE, 32, 16};
    case F32: return (struct layout){32, 0, SCALES_NONE, 0, 0};
    default: return (struct layout){16, 0, SCALES_NONE, 0, 0};
    }
}

INLINE int block_columns(struct layout f) {
    return f.scales == SCALES_NONE ? 1 : f.scales == SCALES_PLAIN ? UNIT_COLUMNS : PANEL_COLUMNS;
}

INLINE int scale_bytes(struct layout f) {
    return VECTOR_BYTES * (f.scales == SCALES_PLAIN     ? 1
                           : f.scales == SCALES_BYTE    ? 9
                           : f.scales == SCALES_SIX_BIT ? 8
                                                        : 0);
}

INLINE int plane_bytes(int bits) { return bits * STRIP_ROWS * UNIT_COLUMNS / 8; }
INLINE int unit_bytes(struct layout f) { return plane_bytes(f.low_bits + f.high_bits); }

INLINE int block_bytes(struct layout f) {
    return scale_bytes(f) + block_columns(f) * STRIP_ROWS * (f.low_bits + f.high_bits) / 8;
}

INLINE size_t strip_bytes(struct layout f, int columns) {
    return (size_t)(columns / block_columns(f)) * block_bytes(f);
}

INLINE uint8_t *strip_of(const struct matrix *matrix, int strip) {
    return matrix->data + strip * strip_bytes(layout_of(matrix->format), matrix->columns);
}
