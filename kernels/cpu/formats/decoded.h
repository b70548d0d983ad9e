// The formats whose quants are not plain fields of bits: IQ1, IQ2 and IQ3, which index a codebook, and TQ1_0, which is
// in base 3. A block is decoded whole, into the vectors that a tile multiplies. DECODED_ZERO is added to each level,
// so that none is negative. layout.h defines quant, level, unit and d, and strip.h defines strips.
//
// In a strip, a block is its d [row], then single bytes [byte][row], and then 32-bit words [word][row].
// The bytes are the scales, as one little-endian string of bits, and then a lone byte of signs if there is one.
//
// TQ1_0's words are those of the file. With a codebook, a word is two 16-bit halves, for a pair of entries that lie
// 8 columns apart. So the columns come out as `pair_columns` leaves groups of 8. The words are, in order:
//
//   low     The indices' low bytes. Word i has pair 2i's in its even bytes, and pair 2i + 1's in its odd ones.
//   high    For each higher bit, a word for every 16 pairs, with a bit for each pair in each half.
//   signs   Word g has the signs of vector g of every unit: bit u of each byte is unit u's.
//
// Most formats store fewer sign bits than they have columns, and a strip stores no more than the file. Sign words 3
// and 7 then share one word, made of their even bytes. With PARITY_SIGNS the other six words come first, and each 8
// columns have an even number of negative signs, which implies the eighth. With GROUP_SIGNS each 8 columns have one
// sign. With UNIT_SIGNS each unit has one sign, so that one byte is enough.
#pragma once

#include "formats/strip.h"
#include "simd/vectors.h"

enum { EVEN_BYTES = 0x00ff00ff, MAX_PAIRS = 32, PLANE_PAIRS = 16 };

INLINE int pair_count(struct layout layout) { return PANEL_COLUMNS / layout.entry_columns / 2; }
INLINE int single_byte_count(struct layout layout) {
    return row_scale_bytes(layout) - 2 + (layout.sign_bytes == UNIT_SIGNS);
}

// Where a row keeps each of its bytes and words, within a block.
INLINE int byte_offset(int index, int row) { return FACTOR_BYTES + index * STRIP_ROWS + row; }
INLINE int word_offset(struct layout layout, int index, int row) {
    return byte_offset(single_byte_count(layout), 0) + 4 * (index * STRIP_ROWS + row);
}

// The index of the word that holds bit `bit` (8 or more) of a pair's indices, and the index of the first sign word.
INLINE int high_word(struct layout layout, int bit, int pair) {
    return pair_count(layout) / 2 + ((bit - 8) * pair_count(layout) + pair) / PLANE_PAIRS;
}
INLINE int first_sign_word(struct layout layout) { return high_word(layout, layout.index_bits, 0); }

// One half of a strip's rows, in one block.
struct half_block {
    const uint8_t *block;
    int row;
};

INLINE vint bytes_at(struct half_block in, int index) { return i_load_bytes(in.block + byte_offset(index, in.row)); }
INLINE vint words_at(struct layout layout, struct half_block in, int index) {
    return i_load(in.block + word_offset(layout, index, in.row));
}

// The bits of `mask`, once `a` is shifted so that its bit `from` is at `to`.
INLINE vint moved_bits(vint a, int from, int to, int32_t mask) { return i_and(i_shift(a, to - from), i_all(mask)); }

// Decodes one sub-block's scale for each row. A stored s stands for 2s + 1.
INLINE vint decode_scale(struct layout layout, struct half_block in, int index) {
    const int bits = layout.subscale_low_bits;
    const int first = index * bits;
    if (!bits) return i_all(1);
    vint field = bytes_at(in, first / 8);
    if (first % 8 + bits > 8) field = i_or(field, i_shift(bytes_at(in, first / 8 + 1), 8));
    return i_or(moved_bits(field, first % 8, 1, (2 << bits) - 2), i_all(1));
}

// Decodes each row's two codebook indices of a pair, as the halves of a word.
INLINE vint decode_indices(struct layout layout, struct half_block in, int pair) {
    vint indices = moved_bits(words_at(layout, in, pair / 2), pair % 2 * 8, 0, EVEN_BYTES);
    UNROLL for (int bit = 8; bit < layout.index_bits; bit++) {
        const vint plane = words_at(layout, in, high_word(layout, bit, pair));
        indices = i_or(indices, moved_bits(plane, pair % PLANE_PAIRS, bit, 0x00010001 << bit));
    }
    return indices;
}

// Decodes a word of signs for each vector of a unit, in which bit u of each byte is unit u's.
INLINE void decode_signs(struct layout layout, struct half_block in, vint signs[UNIT_GROUPS]) {
    const int first = first_sign_word(layout);
    UNROLL for (int side = 0; side < 2; side++) {  // of a unit: 16 columns, which are four vectors
        vint *four = signs + 4 * side;
        if (layout.sign_bytes == COLUMN_SIGNS) {
            UNROLL for (int i = 0; i < 4; i++) four[i] = words_at(layout, in, first + 4 * side + i);
        } else if (layout.sign_bytes == PARITY_SIGNS) {
            const vint kept = moved_bits(words_at(layout, in, first + 6), 8 * side, 0, EVEN_BYTES);
            vint parity = kept;
            UNROLL for (int i = 0; i < 3; i++)
                parity = i_xor(parity, four[i] = words_at(layout, in, first + 3 * side + i));
            four[3] = i_or(kept, i_and(i_xor(parity, i_shift(parity, 8)), i_all(~EVEN_BYTES)));
        } else {
            const vint even = layout.sign_bytes == GROUP_SIGNS
                                  ? moved_bits(words_at(layout, in, first), 8 * side, 0, EVEN_BYTES)
                                  : i_mul(bytes_at(in, single_byte_count(layout) - 1), i_all(0x00010001));
            UNROLL for (int i = 0; i < 4; i++) four[i] = i_or(even, i_shift(even, 8));
        }
    }
}

#if !WORD_TABLES
// Replaces each 16-bit index in `count` vectors with its entry of the table.
INLINE void look_up_words(vint *words, int count, const uint16_t *table, int entries) {
    (void)entries;
    UNROLL for (int i = 0; i < count * LANES; i++) {
        const uint32_t pair = ((const uint32_t *)words)[i];
        uint32_t found = table[pair & 0xffff] | (uint32_t)table[pair >> 16] << 16;
        __asm__("" : "+r"(found));  // Compilers' attempts to vectorise this are slower.
        ((uint32_t *)words)[i] = found;
    }
}
#endif

// Decodes the quants of a block in a codebook format. An entry has a field for each column, the even columns' in its
// low byte. A field and its sign, as bit 3, choose the level.
INLINE void decode_codebook(struct layout layout, const uint16_t *codebook, const uint8_t *block, size_t ahead,
                            vbytes quants[PANEL_UNITS][UNIT_GROUPS * HALVES]) {
    const int pairs = pair_count(layout);
    const int pair_vectors = layout.entry_columns / 2;
    const int field_bits = 8 / pair_vectors;
    vint entries[HALVES * MAX_PAIRS];
    NO_UNROLL for (int half = 0; half < HALVES; half++)
        UNROLL for (int u = 0; u < PANEL_UNITS; u++)
            UNROLL for (int pair = u * pairs / PANEL_UNITS; pair < (u + 1) * pairs / PANEL_UNITS; pair++)
                entries[half * pairs + pair] = decode_indices(layout, (struct half_block){block, half * LANES}, pair);
    prefetch(block, ahead, block_bytes(layout) / 2);
    look_up_words(entries, HALVES * pairs, codebook, 1 << layout.index_bits);

    const vbytes levels = b_add(b_table(layout.levels), b_all(DECODED_ZERO));
    const int prefetch_bytes = block_bytes(layout) / 2 / (HALVES * PANEL_UNITS);
    NO_UNROLL for (int half = 0; half < HALVES; half++) {
        vint signs[UNIT_GROUPS];
        decode_signs(layout, (struct half_block){block, half * LANES}, signs);
        UNROLL for (int u = 0; u < PANEL_UNITS; u++) {
            prefetch(block, ahead + block_bytes(layout) / 2 + (half * PANEL_UNITS + u) * prefetch_bytes,
                     prefetch_bytes);
            UNROLL for (int g = 0; g < UNIT_GROUPS; g++) {
                const vint pair = entries[half * pairs + (u * UNIT_GROUPS + g) / pair_vectors];
                const vint fields =
                    moved_bits(pair, g % pair_vectors * field_bits, 0, field_bits == 2 ? 0x03030303 : 0x07070707);
                const vint choices = i_or(fields, moved_bits(signs[g], u, 3, 0x08080808));
                quants[u][HALVES * g + half] = b_look_up(levels, b_of_words(choices));
            }
        }
    }
}

// Decodes the quants of a block in TQ1_0. A byte is a fraction of 256 whose first five digits in base 3 are levels.
// Multiplying the byte by 9 carries the next two digits out into the byte above.
INLINE void decode_ternary(struct layout layout, const uint8_t *block, size_t ahead,
                           vbytes quants[PANEL_UNITS][UNIT_GROUPS * HALVES]) {
    static const int8_t DIGITS[2][16] = {{-1, -1, -1, 0, 0, 0, 1, 1, 1}, {-1, 0, 1, -1, 0, 1, -1, 0, 1}};
    enum { WORDS = 13 };
    const int prefetch_bytes = block_bytes(layout) / (HALVES * WORDS);
    NO_UNROLL for (int half = 0; half < HALVES; half++)
        UNROLL for (int word = 0; word < WORDS; word++) {
            // The words come in runs of 8, 4 and 1. A run's first digits are neighbouring columns, then its second.
            const int run = word < 8 ? 8 : word < 12 ? 4 : 1;
            const int first = word < 8 ? word : word < 12 ? 32 + word : 60;
            const int digits = run == 1 ? 4 : 5;
            prefetch(block, ahead + (half * WORDS + word) * prefetch_bytes, prefetch_bytes);
            const vint bytes = words_at(layout, (struct half_block){block, half * LANES}, word);
            vint even = bytes;
            vint odd = i_shift(bytes, -8);
            UNROLL for (int digit = 0; digit < digits; digit += 2) {
                even = i_and(even, i_all(EVEN_BYTES));
                odd = i_and(odd, i_all(EVEN_BYTES));
                even = i_add(even, i_shift(even, 3));
                odd = i_add(odd, i_shift(odd, 3));
                const vint carried = i_or(moved_bits(even, 8, 0, EVEN_BYTES), i_and(odd, i_all(~EVEN_BYTES)));
                UNROLL for (int i = 0; i < min_int(2, digits - digit); i++) {
                    const int vector = first + (digit + i) * run;
                    quants[vector / UNIT_GROUPS][vector % UNIT_GROUPS * HALVES + half] =
                        b_look_up(b_add(b_table(DIGITS[i]), b_all(DECODED_ZERO)), b_of_words(carried));
                }
            }
        }
}

// Decodes a block of a strip. Meanwhile it prefetches a block's worth of bytes from `ahead` on.
INLINE void decode_block(struct layout layout, const uint16_t *codebook, const uint8_t *block, size_t ahead,
                         vbytes quants[PANEL_UNITS][UNIT_GROUPS * HALVES], vint scales[][HALVES]) {
    if (layout.index_bits) decode_codebook(layout, codebook, block, ahead, quants);
    else decode_ternary(layout, block, ahead, quants);
    NO_UNROLL for (int half = 0; half < HALVES; half++)
        UNROLL for (int i = 0; i < scale_count(layout); i++)
            scales[i][half] = decode_scale(layout, (struct half_block){block, half * LANES}, i);
}

// `decode_block` for the matrix's format. It is not inlined, so that matmul and embeddings share one compiled copy.
NOT_INLINE void decode_any_block(const struct matrix *matrix, const uint8_t *block, size_t ahead,
                                 vbytes quants[PANEL_UNITS][UNIT_GROUPS * HALVES], vint scales[][HALVES]) {
    switch (matrix->format) {
#define DECODE(format) \
    case format: decode_block(layout_of(format), matrix->codebook, block, ahead, quants, scales); break;
        EACH_DECODED_FORMAT(DECODE)
    default: break;
    }
}
