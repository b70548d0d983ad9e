// LoRA's two thin products. kernels/lora.py describes a packed adapter, whose matrices lie in strips of 16 rows.
//
// Neighbouring rows that use the same adapters form a group, and share each pass over those adapters' weights.
// In `low_rank`, each target has LORA_TOTAL_RANK columns, in which a row's adapters follow one another in whole strips.
#pragma once

#include "matmul/float_tile.h"
#include "matmul/tiling.h"
#include "rows/columns.h"
#include "runtime/device.h"
#include "simd/vector_math.h"

enum { LORA_STRIP_ROWS = 16, LORA_LINE_BYTES = 32, LORA_VECTORS = LORA_STRIP_ROWS / LANES };
enum { LORA_ADAPTERS = 8, LORA_TOTAL_RANK = 512 };  // as in kernels/lora.py
enum { LORA_GROUP_ROWS = 24, LORA_PIECE_COLUMNS = 1024, LORA_AHEAD_BYTES = 2048 };

struct lora_use {
    int32_t first_line;  // negative after a sequence's last adapter
    float scale;
};

struct lora_pair {
    int32_t rank, a_line, b_line;
    float factor;
};

struct lora_job {
    const void *op;
    int *group_starts;  // [groups + 1]
    int groups, pieces;
};

INLINE const struct lora_use *uses_of(const struct lora *lora, int row) {
    const int sequence = lora->owners[lora->output_rows ? lora->output_rows[row] : row];
    return (const struct lora_use *)lora->uses + sequence * LORA_ADAPTERS;
}

INLINE const uint8_t *line_of(const struct lora *lora, struct lora_use use, size_t line) {
    return lora->pool + (use.first_line + line) * LORA_LINE_BYTES;
}

INLINE struct lora_pair pair_of(const struct lora *lora, struct lora_use use, int target) {
    return ((const struct lora_pair *)line_of(lora, use, 0))[lora->targets[target]];
}

// Lists the groups in the scratch space. False if there is no memory.
static bool find_groups(struct device *device, const struct lora *lora, int rows, struct lora_job *job) {
    void *starts;
    if (!device_scratch(device, 1, &(size_t){sizeof(int) * (rows + 1)}, &starts)) return false;
    job->group_starts = starts;
    for (int row = 0, first = 0; row < rows; row++) {
        const bool is_alike = !memcmp(uses_of(lora, row), uses_of(lora, first), sizeof(struct lora_use[LORA_ADAPTERS]));
        if (row == 0 || row - first == LORA_GROUP_ROWS || !is_alike) job->group_starts[job->groups++] = first = row;
    }
    job->group_starts[job->groups] = rows;
    return true;
}

// Multiplies `rows` rows of x by a strip. Of each row's 16 products, the first `width` are added to `out` if `adds`,
// and otherwise written there times `factor`.
INLINE void lora_tile(int rows, bool adds, float *out, size_t out_stride, int width, float factor, const float *x,
                      size_t x_stride, const uint8_t *strip, int columns) {
    const struct float_operand weights = {
        F16, LORA_STRIP_ROWS, LORA_VECTORS, {strip}, .ahead = LORA_AHEAD_BYTES, .pace = LORA_LINE_BYTES};
    vfloat sums[FLOAT_TILE_ROWS * LORA_VECTORS];
    clear_sums(sums, rows, LORA_VECTORS);
    float_tile(rows, sums, x, x_stride, weights, columns);
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < LORA_VECTORS; v++) {
            const int left = width - v * LANES;
            if (left <= 0) break;
            float *place = out + r * out_stride + v * LANES;
            const vfloat sum = sums[r * LORA_VECTORS + v];
            f_store_some(place, left, adds ? f_add(sum, f_load_some(place, left, 0)) : f_mul(sum, f_all(factor)));
        }
}

// Writes one strip's part of factor · A · x, for some rows. Without x, it is the column of A for each row's token.
static void shrink_strip(const struct lora_shrink_op *op, float *out, int first, int rows, const uint8_t *strip,
                         float factor) {
    const size_t stride = op->low_rank.width;
    for (int r = 0; op->tokens && r < rows; r++) {
        const uint16_t *line = (const uint16_t *)strip + (size_t)op->tokens[first + r] * LORA_STRIP_ROWS;
        for (int lane = 0; lane < LORA_STRIP_ROWS; lane += LANES)
            f_store(out + r * stride + lane, f_mul(f_load_half(line + lane), f_all(factor)));
    }
    for (int r = 0, count; !op->tokens && r < rows; r += count) {
        count = next_tile_rows(rows - r, FLOAT_TILE_ROWS);
        WITH_CONSTANT_ROWS(count, FLOAT_TILE_ROWS,
                           lora_tile(ROWS, false, out + r * stride, stride, LORA_STRIP_ROWS, factor,
                                     run_of(&op->x, first + r, 0), op->x.row_stride, strip, op->x.width))
    }
}

// A task of the pool: one group, and one target.
static void shrink_group(const void *context, int index) {
    const struct lora_job *job = context;
    const struct lora_shrink_op *op = job->op;
    const struct lora *lora = &op->lora;
    const int group = index / lora->target_count;
    const int target = index % lora->target_count;
    const int first = job->group_starts[group];
    const int rows = job->group_starts[group + 1] - first;
    const struct lora_use *uses = uses_of(lora, first);
    float *out = op->low_rank.data + (size_t)first * op->low_rank.width + target * LORA_TOTAL_RANK;
    for (int i = 0; i < LORA_ADAPTERS && uses[i].first_line >= 0; i++) {
        const struct lora_pair pair = pair_of(lora, uses[i], target);
        for (size_t strip = 0; strip < (size_t)divide_up(pair.rank, LORA_STRIP_ROWS); strip++, out += LORA_STRIP_ROWS)
            shrink_strip(op, out, first, rows, line_of(lora, uses[i], pair.a_line + strip * op->x.width),
                         uses[i].scale * pair.factor * op->factor);
    }
}

static bool run_lora_shrink(struct device *device, const void *args) {
    const struct lora_shrink_op *op = args;
    struct lora_job job = {.op = op};
    if (!find_groups(device, &op->lora, *op->low_rank.rows, &job)) return false;
    pool_for(device->pool, job.groups * op->lora.target_count, shrink_group, &job);
    return true;
}

// Adds `width` columns of B · low_rank to `rows` rows of `out`. `strip` is the first of those columns' strips of B.
INLINE void expand_tiles(int rows, float *out, size_t out_stride, int width, const float *low_rank, size_t stride,
                         const uint8_t *strip, int rank) {
    for (int column = 0; column < width; column += LORA_STRIP_ROWS, strip += rank * LORA_LINE_BYTES)
        lora_tile(rows, true, out + column, out_stride, width - column, 1, low_rank, stride, strip, rank);
}

// A task of the pool: one group, and a piece of one target's columns.
static void expand_piece(const void *context, int index) {
    const struct lora_job *job = context;
    const struct lora_expand_op *op = job->op;
    const struct lora *lora = &op->lora;
    const int first = job->group_starts[index / job->pieces];
    const int rows = job->group_starts[index / job->pieces + 1] - first;
    int piece = index % job->pieces;
    int target = 0;
    int column = 0;
    for (; piece * LORA_PIECE_COLUMNS >= lora->heights[target]; target++) {
        piece -= divide_up(lora->heights[target], LORA_PIECE_COLUMNS);
        column += lora->heights[target];
    }
    column += piece * LORA_PIECE_COLUMNS;
    const int width = min_int(LORA_PIECE_COLUMNS, lora->heights[target] - piece * LORA_PIECE_COLUMNS);
    const size_t out_stride = op->out.width;
    float *out = op->out.data + first * out_stride + column;
    for (int r = 0; !op->add && r < rows; r++) {
        if (op->bias) memcpy(out + r * out_stride, op->bias + column, width * sizeof(float));
        else memset(out + r * out_stride, 0, width * sizeof(float));
    }

    const struct lora_use *uses = uses_of(lora, first);
    const size_t stride = op->low_rank.width;
    const float *low_rank = op->low_rank.data + first * stride + target * LORA_TOTAL_RANK;
    const size_t first_strip = (size_t)piece * LORA_PIECE_COLUMNS / LORA_STRIP_ROWS;
    for (int i = 0; i < LORA_ADAPTERS && uses[i].first_line >= 0; i++) {
        const struct lora_pair pair = pair_of(lora, uses[i], target);
        const uint8_t *strip = line_of(lora, uses[i], pair.b_line + first_strip * pair.rank);
        for (int r = 0, count; pair.rank && r < rows; r += count) {
            count = next_tile_rows(rows - r, FLOAT_TILE_ROWS);
            WITH_CONSTANT_ROWS(count, FLOAT_TILE_ROWS,
                               expand_tiles(ROWS, out + r * out_stride, out_stride, width, low_rank + r * stride,
                                            stride, strip, pair.rank))
        }
        low_rank += divide_up(pair.rank, LORA_STRIP_ROWS) * LORA_STRIP_ROWS;
    }
}

static bool run_lora_expand(struct device *device, const void *args) {
    const struct lora_expand_op *op = args;
    struct lora_job job = {.op = op};
    if (!find_groups(device, &op->lora, *op->out.rows, &job)) return false;
    for (int target = 0; target < op->lora.target_count; target++)
        job.pieces += divide_up(op->lora.heights[target], LORA_PIECE_COLUMNS);
    pool_for(device->pool, job.groups * job.pieces, expand_piece, &job);
    return true;
}
