// Whether two instruction sets give the same bits on this processor: in matmul, for every format and size of tile,
// and in attention over one page. It guards against a faulty compiler or processor, and takes a few milliseconds.
#include <stdlib.h>

#include "attention/cache.h"
#include "formats/layout.h"
#include "isa/sets.h"

enum { MAX_ROWS = 11, MATRIX_BYTES = MAX_STRIP_ROWS * PANEL_COLUMNS * sizeof(float) };
enum { HEADS = 2, HEAD_DIM = 64, QKV_WIDTH = (HEADS + 2) * HEAD_DIM, PAGE_BYTES = 4 * PAGE_TOKENS * HEAD_DIM };
static const int32_t BATCHES[] = {1, 2, 3, 4, 7, 8, MAX_ROWS};

struct trial {
    _Alignas(CACHE_LINE) uint8_t blocks[MATRIX_BYTES], weights[MATRIX_BYTES], page[PAGE_BYTES];
    float x[MAX_ROWS * PANEL_COLUMNS], out[MAX_ROWS * HEADS * HEAD_DIM];
    uint16_t codebook[2048];
    uint32_t noise;
    uint64_t digest;  // of every output so far
};

static int32_t next_noise(struct trial *trial) { return (int32_t)(trial->noise = trial->noise * 1664525 + 1013904223); }

static bool run(struct device *device, enum op_kind kind, const void *args) {
    return treadle_run(device, &(struct op){kind, args}, 1);
}

static void digest_outputs(struct trial *trial, int count) {
    for (int i = 0; i < count; i++) trial->digest = (trial->digest ^ ((uint32_t *)trial->out)[i]) * 0x100000001b3;
}

// Any bytes make a file's blocks, so long as their floats are finite. A float has its exponent's top in an odd byte.
static void fill_blocks(struct trial *trial, struct layout f) {
    for (size_t i = 0; i < MAX_STRIP_ROWS * row_bytes(f, PANEL_COLUMNS); i++) {
        const uint8_t noise = next_noise(trial) >> 24;
        if (f.has_exponent) trial->blocks[i] = i % row_block_bytes(f) ? noise : 128;
        else trial->blocks[i] = i % 2 ? noise & 0xbf : noise;
    }
}

static bool multiply(struct device *device, struct trial *trial, enum format format) {
    memset(trial->weights, 0, MATRIX_BYTES);
    const struct matrix matrix = {trial->weights, format, MAX_STRIP_ROWS, PANEL_COLUMNS, trial->codebook};
    fill_blocks(trial, layout_of(format));
    bool ran = run(device, OP_PACK, &(struct pack_op){matrix, trial->blocks});
    for (size_t i = 0; i < sizeof BATCHES / sizeof *BATCHES; i++) {
        const struct project_op op = {.out = {trial->out, &BATCHES[i], MAX_STRIP_ROWS},
                                      .x = {trial->x, &BATCHES[i], PANEL_COLUMNS},
                                      .matrices = {matrix},
                                      .matrix_count = 1};
        ran &= run(device, OP_PROJECT, &op);
        digest_outputs(trial, BATCHES[i] * MAX_STRIP_ROWS);
    }
    return ran;
}

static bool attend(struct device *device, struct trial *trial, enum format format, int32_t rows) {
    _Static_assert((int)QKV_WIDTH == PANEL_COLUMNS, "the rows of x serve as Q, K and V");
    const int32_t one = 1, zeros[MAX_ROWS] = {0}, starts[] = {0, rows};
    int32_t positions[MAX_ROWS];
    for (int i = 0; i < MAX_ROWS; i++) positions[i] = i;
    const struct batch batch = {&one, .positions = positions, .owners = zeros, .starts = starts, .pages = zeros};
    const struct cache cache = {trial->page, 1, HEAD_DIM, format, format};
    const struct buffer qkv = {trial->x, &rows, QKV_WIDTH}, out = {trial->out, &rows, HEADS * HEAD_DIM};
    const bool ran = run(device, OP_ROPE_STORE, &(struct rope_store_op){qkv, cache, trial->x, .batch = batch}) &&
                     run(device, OP_ATTEND, &(struct attend_op){out, qkv, cache, 0.5f, .batch = batch});
    digest_outputs(trial, rows * HEADS * HEAD_DIM);
    return ran;
}

// False if there was no memory to run the trial.
static bool digest_of(operation *const operations[OP_COUNT], uint64_t *digest) {
    struct device *device = device_open(operations, 1);
    if (!device) return false;
    struct trial trial = {.noise = 1};
    for (int i = 0; i < MAX_ROWS * PANEL_COLUMNS; i++) trial.x[i] = next_noise(&trial) * 0x1p-31f;
    for (size_t i = 0; i < sizeof trial.codebook / 2; i++) trial.codebook[i] = next_noise(&trial) >> 16;
    bool ran = true;
    for (size_t i = 0; i < sizeof BATCHES / sizeof *BATCHES; i++)
        ran &= attend(device, &trial, F16, BATCHES[i]) && attend(device, &trial, Q8_0, BATCHES[i]);
    for (enum format format = 0; format < FORMAT_COUNT; format++) ran &= multiply(device, &trial, format);
    treadle_close(device);
    *digest = trial.digest;
    return ran;
}

bool sets_agree(operation *const one[OP_COUNT], operation *const other[OP_COUNT]) {
    uint64_t digests[2];
    return digest_of(one, &digests[0]) && digest_of(other, &digests[1]) && digests[0] == digests[1];
}
