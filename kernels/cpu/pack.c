// Moves weights from a GGUF file's order into that of formats.h, and reads single rows back out.
#include "formats.h"
#include "half.h"

// One row's block, with every number in a byte of its own.
struct block {
    uint8_t quants[PANEL_COLUMNS];
    uint8_t small[16];  // the sixteen scales, or eight scales and eight mins
    uint16_t d, dmin;
};

// `count` bytes hold 8 / bits runs of `count` fields, the first run in their lowest bits. Adds them at bit `at`.
INLINE void spread(uint8_t *restrict quants, const uint8_t *restrict bytes, int count, int bits, int at) {
    UNROLL for (int run = 0; run < 8 / bits; run++)
        for (int i = 0; i < count; i++) quants[run * count + i] |= (bytes[i] >> run * bits & ((1 << bits) - 1)) << at;
}

INLINE void decode(enum format format, const uint8_t *in, struct block *out) {
    memset(out->quants, 0, block_columns(layout_of(format)));
    memcpy(&out->d, format == Q6_K ? in + 208 : in, 2);
    switch (format) {
    case Q8_0: memcpy(out->quants, in + 2, 32); break;
    case Q4_0: spread(out->quants, in + 2, 16, 4, 0); break;
    case Q5_0:
        for (int i = 0; i < 4; i++) spread(out->quants + 8 * i, in + 2 + i, 1, 1, 4);
        spread(out->quants, in + 6, 16, 4, 0);
        break;
    case Q4_K:
    case Q5_K:
        memcpy(&out->dmin, in + 2, 2);
        for (int i = 0; i < 4; i++) {
            uint8_t scale = in[4 + i], min = in[8 + i], later = in[12 + i];
            out->small[i] = scale & 63;
            out->small[4 + i] = scale >> 6 << 4 | (later & 15);
            out->small[8 + i] = min & 63;
            out->small[12 + i] = min >> 6 << 4 | later >> 4;
            spread(out->quants + 64 * i, in + (format == Q5_K ? 48 : 16) + 32 * i, 32, 4, 0);
        }
        if (format == Q5_K) spread(out->quants, in + 16, 32, 1, 4);
        break;
    case Q6_K:
        for (int i = 0; i < 2; i++) {
            spread(out->quants + 128 * i, in + 64 * i, 64, 4, 0);
            spread(out->quants + 128 * i, in + 128 + 32 * i, 32, 2, 4);
        }
        memcpy(out->small, in + 192, 16);
        break;
    default: break;
    }
}

// Where a row keeps its four bytes of a vector.
INLINE int lane_offset(int vector, int row) { return vector * VECTOR_BYTES + row % 8 * 4; }

INLINE uint32_t load_word(const uint8_t *bytes) {
    uint32_t word;
    memcpy(&word, bytes, 4);
    return word;
}

INLINE void merge_word(uint8_t *bytes, uint32_t word) {
    word |= load_word(bytes);
    memcpy(bytes, &word, 4);
}

INLINE uint32_t field_mask(int bits) { return ((1u << bits) - 1) * 0x01010101u; }

INLINE void put_fields(uint8_t *plane, int bits, int vector, int row, uint32_t fields) {
    if (bits) merge_word(plane + lane_offset(vector * bits / 8, row), (fields & field_mask(bits)) << vector * bits % 8);
}

INLINE uint32_t get_fields(const uint8_t *plane, int bits, int vector, int row) {
    return bits ? load_word(plane + lane_offset(vector * bits / 8, row)) >> vector * bits % 8 & field_mask(bits) : 0;
}

INLINE void put_block(struct layout f, const struct block *in, uint8_t *out, int row) {
    int half = row / 8;
    memcpy(out + 2 * row, &in->d, 2);
    if (f.scales == SCALES_BYTE)
        for (int i = 0; i < 4; i++) memcpy(out + lane_offset(1 + 2 * i + half, row), in->small + 4 * i, 4);
    if (f.scales == SCALES_SIX_BIT) {
        memcpy(out + VECTOR_BYTES + 2 * row, &in->dmin, 2);
        for (int i = 0; i < 3; i++) {
            uint32_t top = load_word(in->small + 12) >> 2 * i & field_mask(2);
            merge_word(out + lane_offset(2 + 2 * i + half, row), load_word(in->small + 4 * i) | top << 6);
        }
    }
    for (int u = 0; u < block_columns(f) / UNIT_COLUMNS; u++) {
        uint8_t *unit = out + scale_bytes(f) + u * unit_bytes(f);
        UNROLL for (int group = 0; group < 8; group++) {
            uint32_t quants = load_word(in->quants + u * UNIT_COLUMNS + 4 * group);
            put_fields(unit, f.low_bits, 2 * group + half, row, quants);
            put_fields(unit + plane_bytes(f.low_bits), f.high_bits, 2 * group + half, row, quants >> f.low_bits);
        }
    }
}

INLINE void get_block(struct layout f, const uint8_t *in, int row, struct block *out) {
    int half = row / 8;
    memcpy(&out->d, in + 2 * row, 2);
    if (f.scales == SCALES_BYTE)
        for (int i = 0; i < 4; i++) memcpy(out->small + 4 * i, in + lane_offset(1 + 2 * i + half, row), 4);
    if (f.scales == SCALES_SIX_BIT) {
        memcpy(&out->dmin, in + VECTOR_BYTES + 2 * row, 2);
        memset(out->small, 0, 16);
        for (int i = 0; i < 3; i++) {
            uint32_t word = load_word(in + lane_offset(2 + 2 * i + half, row));
            merge_word(out->small + 4 * i, word & field_mask(6));
            merge_word(out->small + 12, (word >> 6 & field_mask(2)) << 2 * i);
        }
    }
    for (int u = 0; u < block_columns(f) / UNIT_COLUMNS; u++) {
        const uint8_t *unit = in + scale_bytes(f) + u * unit_bytes(f);
        for (int group = 0; group < 8; group++) {
            uint32_t quants = get_fields(unit, f.low_bits, 2 * group + half, row) |
                              get_fields(unit + plane_bytes(f.low_bits), f.high_bits, 2 * group + half, row)
                                  << f.low_bits;
            memcpy(out->quants + u * UNIT_COLUMNS + 4 * group, &quants, 4);
        }
    }
}

INLINE void pack_rows(enum format format, const struct pack_op *op, int strip) {
    const struct layout f = layout_of(format);
    const int blocks = op->out.columns / block_columns(f), file_bytes = block_bytes(f) / STRIP_ROWS;
    const int rows = min_int(STRIP_ROWS, op->out.rows - strip * STRIP_ROWS);
    const uint8_t *first = op->blocks + (size_t)strip * STRIP_ROWS * blocks * file_bytes;
    uint8_t *out = strip_of(&op->out, strip);
    for (int index = 0; index < blocks; index++, out += block_bytes(f))
        for (int row = 0; row < rows; row++) {
            const uint8_t *in = first + ((size_t)row * blocks + index) * file_bytes;
            if (f.scales == SCALES_NONE) {
                memcpy(out + row * file_bytes, in, file_bytes);
            } else {
                struct block block;
                decode(format, in, &block);
                put_block(f, &block, out, row);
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

bool run_pack(struct device *device, const void *args) {
    const struct pack_op *op = args;
    pool_for(device->pool, divide_up(op->out.rows, STRIP_ROWS), pack_strip, op);
    return true;
}

static float float_weight(enum format format, const uint8_t *column, int row) {
    if (format == F32) return ((const float *)column)[row];
    uint16_t bits = ((const uint16_t *)column)[row];
    return format == F16 ? float_from_half(bits) : float_from_bfloat(bits);
}

static void dequantise(struct layout f, const uint8_t *in, int row, float *out) {
    struct block block = {0};
    get_block(f, in, row, &block);
    for (int first = 0; first < block_columns(f); first += 16) {
        float scale = float_from_half(block.d), min = 0;
        if (f.scales == SCALES_BYTE) scale *= (int8_t)block.small[first / 16];
        if (f.scales == SCALES_SIX_BIT) {
            scale *= block.small[first / 32];
            min = float_from_half(block.dmin) * block.small[8 + first / 32];
        }
        for (int i = first; i < first + 16; i++) out[i] = scale * ((int8_t)block.quants[i] - f.zero) - min;
    }
}

static void embed_row(const void *context, int index) {
    const struct embed_op *op = context;
    const struct layout f = layout_of(op->table.format);
    const int token = op->batch.tokens[index], row = token % STRIP_ROWS;
    const uint8_t *block = strip_of(&op->table, token / STRIP_ROWS);
    float *out = op->out.data + (size_t)index * op->out.width;
    for (int column = 0; column < op->table.columns; column += block_columns(f), block += block_bytes(f)) {
        if (f.scales == SCALES_NONE) out[column] = float_weight(op->table.format, block, row);
        else dequantise(f, block, row, out + column);
    }
}

bool run_embed(struct device *device, const void *args) {
    const struct embed_op *op = args;
    pool_for(device->pool, *op->out.rows, embed_row, op);
    return true;
}

bool run_gather(struct device *device, const void *args) {
    (void)device;
    const struct gather_op *op = args;
    const size_t width = op->out.width;
    for (int i = 0; i < *op->out.rows; i++)
        memcpy(op->out.data + i * width, op->x.data + op->batch.output_rows[i] * width, width * sizeof(float));
    return true;
}
