// Q8_0, IQ4_NL and IQ4_XS on AVX2, whose byte multiply cannot take eight-bit levels without overflow. This file
// stands in for quantise.h and quant_tile.h, and gives the same bits. It extends both sides to 16 bits.
//
// Many rows use Winograd's inner product, which halves the multiplications:
//
//     w0 x0 + w1 x1 = (w0 + x1)(w1 + x0) - w0 w1 - x0 x1
//
// The last two terms belong to one side each, so each is worked out once and shared. w0 is raised by 128, which spares
// two shifts in extending it, and the activations' term takes the 128 off again.
#pragma once

#include "matmul/quant_tile.h"

// 256 columns of one row of activations, as 16-bit quants.
struct int16_panel {
    int16_t quants[PANEL_COLUMNS];  // each four columns in the order 0, 2, 1, 3
    float scales[PANEL_UNITS];
    int32_t biases[PANEL_UNITS];  // minus the sum of x0 (x1 + 128)
};

// A panel of weights, extended to 16 bits once for all its tiles.
struct int16_weights {
    vint even[PANEL_UNITS][16], odd[PANEL_UNITS][16];  // each vector's columns 0 and 2, and 1 and 3
    vint biases[PANEL_UNITS][2];                       // minus the sum of w0 w1
    vfloat scales[PANEL_UNITS][2];
};

INLINE void quantise_int16_panel(const float *x, int units, struct int16_panel *out) {
    const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15);
    for (int u = 0; u < units; u++, x += UNIT_COLUMNS) {
        vfloat inverse;
        vint quants[4];
        vint products = i_all(0);
        out->scales[u] = block_scale(x, UNIT_COLUMNS, &inverse);
        round_unit(x, inverse, quants);
        UNROLL for (int i = 0; i < 2; i++) {
            vint words = _mm256_permute4x64_epi64(_mm256_packs_epi32(quants[2 * i], quants[2 * i + 1]), 0xd8);
            words = _mm256_shuffle_epi8(words, _mm256_set_m128i(order, order));
            _mm256_storeu_si256((__m256i *)(out->quants + u * UNIT_COLUMNS + 16 * i), words);
            const vint raised = _mm256_add_epi16(_mm256_srli_epi64(words, 32), _mm256_set1_epi16(128));
            products = i_add(products, _mm256_madd_epi16(words, raised));
        }
        uint32_t lanes[8];
        i_store((int32_t *)lanes, products);
        out->biases[u] = (int32_t)-(lanes[0] + lanes[2] + lanes[4] + lanes[6]);
    }
}

INLINE void extend_weights(struct layout layout, const uint8_t *weights, int units, struct int16_weights *out) {
    for (int u = 0; u < units; u++)
        UNROLL for (int half = 0; half < 2; half++) {
            vint bias = i_all(0);
            UNROLL for (int vector = half; vector < 16; vector += 2) {
                vbytes quants = unpack_quants(layout, unit_of(layout, weights, u), vector);
                vint even = _mm256_xor_si256(_mm256_and_si256(quants, _mm256_set1_epi16(255)), _mm256_set1_epi16(128));
                vint odd = _mm256_srai_epi16(quants, 8);
                out->even[u][vector] = even;
                out->odd[u][vector] = odd;
                bias = _mm256_sub_epi32(bias, _mm256_madd_epi16(even, odd));
            }
            out->biases[u][half] = bias;
            out->scales[u][half] = unit_factor(layout, weights, out->scales, u, half);
        }
}

// totals[r] += the panel's weights · x[r], for a whole tile of rows, by Winograd's inner product.
INLINE void winograd_tile(struct layout layout, const uint8_t *weights, const struct int16_weights *unpacked,
                          const struct int16_panel *x, int units, vfloat totals[][2], size_t ahead) {
    const int fetch_bytes = bytes_per_unit(layout) / 2;
    _Pragma("GCC unroll 1") for (int u = 0; u < units; u++) {
        prefetch(weights, ahead + u * fetch_bytes, fetch_bytes);
        vint sums[QUANT_TILE_ROWS][2];
        UNROLL for (int r = 0; r < QUANT_TILE_ROWS; r++)
            UNROLL for (int half = 0; half < 2; half++)
                sums[r][half] = i_add(unpacked->biases[u][half], i_repeat(&x[r].biases[u]));
        UNROLL for (int group = 0; group < 8; group++) {
            vint even[2], odd[2];
            UNROLL for (int half = 0; half < 2; half++) {
                even[half] = unpacked->even[u][2 * group + half];
                odd[half] = unpacked->odd[u][2 * group + half];
            }
            UNROLL for (int r = 0; r < QUANT_TILE_ROWS; r++) {
                const int16_t *four = x[r].quants + u * UNIT_COLUMNS + 4 * group;
                vint x_even = b_repeat(four);
                vint x_odd = b_repeat(four + 2);
                UNROLL for (int half = 0; half < 2; half++) {
                    vint product =
                        _mm256_madd_epi16(_mm256_add_epi16(even[half], x_odd), _mm256_add_epi16(odd[half], x_even));
                    sums[r][half] = i_add(sums[r][half], product);
                    PIN(sums[r][half]);
                }
            }
        }
        UNROLL for (int r = 0; r < QUANT_TILE_ROWS; r++)
            UNROLL for (int half = 0; half < 2; half++) {
                vfloat factor = f_mul(unpacked->scales[u][half], f_all(x[r].scales[u]));
                totals[r][half] = f_fma(f_from_int(sums[r][half]), factor, totals[r][half]);
            }
    }
}

// totals[r] += the panel's weights · x[r], for a few rows, by plain multiplication. The weights are left in the high
// byte of each word, so the sums are 256 times too large until the final shift.
INLINE void streaming_int16_tile(struct layout layout, int rows, const uint8_t *weights,
                                 const struct int16_weights *unpacked, const struct int16_panel *x, int units,
                                 vfloat totals[][2]) {
    _Pragma("GCC unroll 1") for (int u = 0; u < units; u++) {
        prefetch(weights, stream_ahead(rows) + u * bytes_per_unit(layout), bytes_per_unit(layout));
        vint sums[QUANT_TILE_ROWS][2];
        UNROLL for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = i_all(0);
        UNROLL for (int vector = 0; vector < 16; vector++) {
            vbytes quants = unpack_quants(layout, unit_of(layout, weights, u), vector);
            vint even = _mm256_slli_epi16(quants, 8);
            vint odd = _mm256_and_si256(quants, _mm256_set1_epi16(-256));
            UNROLL for (int r = 0; r < rows; r++) {
                const int16_t *four = x[r].quants + u * UNIT_COLUMNS + vector / 2 * 4;
                vint product =
                    i_add(_mm256_madd_epi16(even, b_repeat(four)), _mm256_madd_epi16(odd, b_repeat(four + 2)));
                sums[r][vector % 2] = i_add(sums[r][vector % 2], product);
                PIN(sums[r][vector % 2]);
            }
        }
        UNROLL for (int half = 0; half < 2; half++)
            UNROLL for (int r = 0; r < rows; r++) {
                vfloat factor = f_mul(unit_factor(layout, weights, unpacked->scales, u, half), f_all(x[r].scales[u]));
                totals[r][half] = f_fma(f_from_int(_mm256_srai_epi32(sums[r][half], 8)), factor, totals[r][half]);
            }
    }
}

// totals[r] += the panel's weights · x[r], for any number of rows.
INLINE void multiply_int16_panel(struct layout layout, const uint8_t *weights, int units, const struct int16_panel *x,
                                 int rows, vfloat totals[][2]) {
    struct int16_weights unpacked;
    unpack_unit_factors(layout, weights, unpacked.scales);
    int r = 0;
    if (rows >= 2 * QUANT_TILE_ROWS) {
        extend_weights(layout, weights, units, &unpacked);
        for (; r + QUANT_TILE_ROWS <= rows; r += QUANT_TILE_ROWS)
            winograd_tile(layout, weights, &unpacked, x + r, units, totals + r,
                          bytes_per_unit(layout) * (2 * PANEL_UNITS + (r ? units : 0)) / 2);
    }
    for (; r < rows; r += QUANT_TILE_ROWS) switch (min_int(rows - r, QUANT_TILE_ROWS)) {
#define STREAM_ROWS(n) case n: streaming_int16_tile(layout, n, weights, &unpacked, x + r, units, totals + r); break;
        STREAM_ROWS(1) STREAM_ROWS(2) STREAM_ROWS(3) STREAM_ROWS(4)
    }
}
