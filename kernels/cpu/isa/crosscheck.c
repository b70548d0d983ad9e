// Whether a build of the quantised matmul gives the same bits as AVX2's on this processor, in every format and tile.
#if defined(__x86_64__)
#include <stdlib.h>

#include "formats/layout.h"

enum { MAX_ROWS = 11, ALL_ROWS = 2 + 5 + MAX_ROWS, STRIP_BYTES = 2 * STRIP_ROWS * PANEL_COLUMNS };
static const int32_t BATCHES[] = {2, 5, MAX_ROWS};

struct trial {
    _Alignas(CACHE_LINE) uint8_t blocks[STRIP_BYTES], weights[STRIP_BYTES];
    float x[MAX_ROWS * PANEL_COLUMNS], out[2][ALL_ROWS * STRIP_ROWS];
    uint32_t noise;
};

static int32_t next_noise(struct trial *trial) { return (int32_t)(trial->noise = trial->noise * 1664525 + 1013904223); }

// Any bytes make a file's blocks, so long as their scales are finite. A float16 has its exponent in an odd byte.
static void fill_blocks(struct trial *trial, struct layout f) {
    for (size_t i = 0; i < strip_bytes(f, PANEL_COLUMNS); i++) {
        const uint8_t noise = next_noise(trial) >> 24;
        if (f.has_exponent) trial->blocks[i] = i % (block_bytes(f) / STRIP_ROWS) ? noise : 128;
        else trial->blocks[i] = i % 2 ? noise & 0xbf : noise;
    }
}

// Fills `out` with the products of batches of each size, one after another.
static bool multiply(struct device *device, operation *project, struct trial *trial, enum format format, float *out) {
    const struct matrix matrix = {memset(trial->weights, 0, STRIP_BYTES), format, STRIP_ROWS, PANEL_COLUMNS};
    run_pack(device, &(struct pack_op){matrix, trial->blocks});
    for (size_t i = 0; i < sizeof BATCHES / sizeof *BATCHES; out += BATCHES[i++] * STRIP_ROWS) {
        const struct project_op op = {.out = {out, &BATCHES[i], STRIP_ROWS},
                                      .x = {trial->x, &BATCHES[i], PANEL_COLUMNS},
                                      .matrices = {matrix},
                                      .matrix_count = 1};
        if (!project(device, &op)) return false;
    }
    return true;
}

bool agrees_with_avx2(operation *project) {
    struct device device = {.pool = pool_start(1), .threads = 1};
    if (!device.pool) return false;
    struct trial trial = {.noise = 1};
    for (int i = 0; i < MAX_ROWS * PANEL_COLUMNS; i++) trial.x[i] = next_noise(&trial) * 0x1p-31f;
    bool agree = true;
    for (enum format format = 0; agree && format < FORMAT_COUNT; format++) {
        if (is_float(layout_of(format))) continue;
        fill_blocks(&trial, layout_of(format));
        for (int i = 0; i < 2; i++) {
            device.pairs_columns = i;
            agree &= multiply(&device, i ? avx2_operations[OP_PROJECT] : project, &trial, format, trial.out[i]);
        }
        agree &= !memcmp(trial.out[0], trial.out[1], sizeof trial.out[0]);
    }
    pool_stop(device.pool);
    free(device.scratch);
    return agree;
}
#endif
