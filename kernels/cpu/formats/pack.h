// Moves weights from a GGUF file's order into that of strip.h, and reads single rows back out.
#pragma once

#include "formats/file_blocks.h"
#include "formats/pack_decoded.h"
#include "runtime/device.h"
#include "simd/half.h"

// Where a row keeps its four bytes of a vector.
INLINE int lane_offset(int vector, int row) { return vector * VECTOR_BYTES + row % LANES * 4; }

INLINE uint32_t load_word(const uint8_t *bytes) {
    uint32_t word;
    memcpy(&word, bytes, 4);
    return word;
}

INLINE void merge_word(uint8_t *bytes, uint32_t word) {
    word |= load_word(bytes);
    memcpy(bytes, &word, 4);
}

// A mask of the lowest `bits` of each of four bytes.
INLINE uint32_t field_mask(int bits) { return ((1u << bits) - 1) * 0x01010101u; }

// Stores four of a row's fields, one from each byte of `fields`, in a plane.
INLINE void put_fields(uint8_t *plane, int bits, int vector, int row, uint32_t fields) {
    if (bits) merge_word(plane + lane_offset(vector * bits / 8, row), (fields & field_mask(bits)) << vector * bits % 8);
}

INLINE uint32_t get_fields(const uint8_t *plane, int bits, int vector, int row) {
    return bits ? load_word(plane + lane_offset(vector * bits / 8, row)) >> vector * bits % 8 & field_mask(bits) : 0;
}

// The fourth word of 6-bit numbers that three stored words give, as strip.h defines it.
INLINE uint32_t fourth_word(const uint32_t stored[3]) {
    return (stored[0] >> 6 ^ stored[1] >> 4 ^ stored[2] >> 2) & field_mask(6);
}

// Stores sixteen of a row's 6-bit numbers, which are vectors `vector`, and the next three of the same half.
INLINE void put_six_bits(uint8_t *plane, int vector, int row, const uint8_t *numbers) {
    uint32_t words[4];
    memcpy(words, numbers, sizeof words);
    const uint32_t to_flip = words[3] ^ fourth_word(words);  // Word i's top bits flip only bits 2i and 2i + 1 of that.
    UNROLL for (int i = 0; i < 3; i++)
        merge_word(plane + six_bit_offset(vector) + i * SIX_BIT_STEP + lane_offset(0, row),
                   words[i] | (to_flip >> 2 * i & field_mask(2)) << 6);
}

INLINE void get_six_bits(const uint8_t *plane, int vector, int row, uint8_t *numbers) {
    uint32_t words[4];
    UNROLL for (int i = 0; i < 3; i++)
        words[i] = load_word(plane + six_bit_offset(vector) + i * SIX_BIT_STEP + lane_offset(0, row));
    words[3] = fourth_word(words);
    UNROLL for (int i = 0; i < 3; i++) words[i] &= field_mask(6);
    memcpy(numbers, words, sizeof words);
}

// Stores `count` of a row's numbers as a plane of their low bits and a plane of their high bits.
INLINE void put_numbers(uint8_t *planes, int low_bits, int high_bits, int row, const uint8_t *numbers, int count) {
    if (low_bits == 6) {
        UNROLL for (int i = 0; i < count / 4; i += 4) put_six_bits(planes, 2 * i + row / LANES, row, numbers + 4 * i);
        return;
    }
    UNROLL for (int i = 0; i < count / 4; i++) {
        const uint32_t four = load_word(numbers + 4 * i);
        put_fields(planes, low_bits, 2 * i + row / LANES, row, four);
        put_fields(planes + low_bits * count * STRIP_ROWS / 8, high_bits, 2 * i + row / LANES, row, four >> low_bits);
    }
}

INLINE void get_numbers(const uint8_t *planes, int low_bits, int high_bits, int row, uint8_t *numbers, int count) {
    if (low_bits == 6) {
        for (int i = 0; i < count / 4; i += 4) get_six_bits(planes, 2 * i + row / LANES, row, numbers + 4 * i);
        return;
    }
    for (int i = 0; i < count / 4; i++) {
        const int vector = 2 * i + row / LANES;
        const uint32_t high = get_fields(planes + low_bits * count * STRIP_ROWS / 8, high_bits, vector, row);
        const uint32_t four = get_fields(planes, low_bits, vector, row) | high << low_bits;
        memcpy(numbers + 4 * i, &four, 4);
    }
}

// Stores one row's block in a strip's block, which starts as zeros.
INLINE void put_block(struct layout layout, const struct row_block *in, uint8_t *out, int row) {
    if (layout.has_exponent) memcpy(out + row, &in->d, 1);
    else memcpy(out + 2 * row, &in->d, 2);
    if (layout.has_min) memcpy(out + FACTOR_BYTES + 2 * row, &in->min, 2);
    put_numbers(out + subscale_offset(layout), layout.subscale_low_bits, layout.subscale_high_bits, row, in->subscales,
                subscale_count(layout));
    for (int u = 0; u < layout.columns / UNIT_COLUMNS; u++)
        put_numbers(out + scale_bytes(layout) + u * unit_bytes(layout), layout.low_bits, layout.high_bits, row,
                    in->quants + u * UNIT_COLUMNS, UNIT_COLUMNS);
}

// Reads one row's block back out of a strip's block. `out` starts as zeros.
INLINE void get_block(struct layout layout, const uint8_t *in, int row, struct row_block *out) {
    if (layout.has_exponent) out->d = in[row];
    else memcpy(&out->d, in + 2 * row, 2);
    if (layout.has_min) memcpy(&out->min, in + FACTOR_BYTES + 2 * row, 2);
    get_numbers(in + subscale_offset(layout), layout.subscale_low_bits, layout.subscale_high_bits, row, out->subscales,
                subscale_count(layout));
    for (int u = 0; u < layout.columns / UNIT_COLUMNS; u++)
        get_numbers(in + scale_bytes(layout) + u * unit_bytes(layout), layout.low_bits, layout.high_bits, row,
                    out->quants + u * UNIT_COLUMNS, UNIT_COLUMNS);
}

// Packs one strip of a matrix from the file's blocks.
INLINE void pack_rows(enum format format, const struct pack_op *op, int strip) {
    const struct layout layout = layout_of(format);
    const int blocks = op->out.columns / layout.columns;
    const int file_bytes = row_block_bytes(layout);
    const int rows = min_int(STRIP_ROWS, op->out.rows - strip * STRIP_ROWS);
    const uint8_t *first = op->blocks + (size_t)strip * STRIP_ROWS * blocks * file_bytes;
    uint8_t *out = strip_of(&op->out, strip);
    for (int index = 0; index < blocks; index++, out += block_bytes(layout))
        for (int row = 0; row < rows; row++) {
            const uint8_t *in = first + ((size_t)row * blocks + index) * file_bytes;
            if (is_float(layout)) {
                memcpy(out + row * file_bytes, in, file_bytes);
            } else if (layout.is_decoded) {
                pack_decoded(format, in, out, row);
            } else {
                struct row_block block;
                read_block(format, in, &block);
                if (pairs_columns(layout)) pair_columns(layout.subblock_columns, block.quants, false);
                put_block(layout, &block, out, row);
            }
        }
}

static void pack_strip(const void *context, int strip) {
    const struct pack_op *op = context;
    switch (op->out.format) {
#define PACK(format) case format: pack_rows(format, op, strip); break;
        EACH_FLOAT_FORMAT(PACK) EACH_QUANTISED_FORMAT(PACK)
    default: break;
    }
}

static bool run_pack(struct device *device, const void *args) {
    const struct pack_op *op = args;
    pool_for(device->pool, divide_up(op->out.rows, STRIP_ROWS), pack_strip, op);
    return true;
}

static float float_weight(enum format format, const uint8_t *column, int row) {
    if (format == F32) return ((const float *)column)[row];
    uint16_t bits = ((const uint16_t *)column)[row];
    return format == F16 ? float_from_half(bits) : float_from_bfloat(bits);
}

// Writes the weights of one row of a strip's block as floats.
static void dequantise(struct layout layout, const uint8_t *in, int row, float *out) {
    struct row_block block = {0};
    get_block(layout, in, row, &block);
    if (pairs_columns(layout)) pair_columns(layout.subblock_columns, block.quants, true);
    const float d = layout.has_exponent ? ldexpf(1, block.d - 128) : float_from_half(block.d);
    const int zero = layout.has_min ? 0 : layout.zero;
    for (int first = 0; first < layout.columns; first += 16) {
        float scale = d;
        float min = float_from_half(block.min);
        if (layout.subblock_columns) {
            const uint8_t *subscales = block.subscales + first / layout.subblock_columns;
            scale *= (int8_t)subscales[0] - layout.subscale_zero;
            min *= -subscales[scale_count(layout)];
        }
        if (layout.levels)
            for (int i = first; i < first + 16; i++) block.quants[i] = layout.levels[block.quants[i]];
        for (int i = first; i < first + 16; i++) out[i] = scale * ((int8_t)block.quants[i] - zero) + min;
    }
}

static void embed_row(const void *context, int index) {
    const struct embed_op *op = context;
    const struct layout layout = layout_of(op->table.format);
    const int token = op->batch.tokens[index];
    const int row = token % STRIP_ROWS;
    const uint8_t *block = strip_of(&op->table, token / STRIP_ROWS);
    float *out = op->out.data + (size_t)index * op->out.width;
    for (int column = 0; column < op->table.columns; column += layout.columns, block += block_bytes(layout)) {
        if (is_float(layout)) out[column] = float_weight(op->table.format, block, row);
        else if (layout.is_decoded) dequantise_decoded(&op->table, block, row, out + column);
        else dequantise(layout, block, row, out + column);
    }
}

static bool run_embed(struct device *device, const void *args) {
    const struct embed_op *op = args;
    pool_for(device->pool, *op->out.rows, embed_row, op);
    return true;
}
