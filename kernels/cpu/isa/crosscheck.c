// Whether two instruction sets give the same bits on this processor: in matmul, for every format and size of tile,
// and in attention over one page. It guards against a faulty compiler or processor, and takes a few milliseconds.
#include <stdlib.h>

#include "attention/cache.h"
#include "formats/layout.h"
#include "isa/sets.h"

enum { MAX_ROWS = 11, MATRIX_BYTES = MAX_STRIP_ROWS * PANEL_COLUMNS * sizeof(float) };
enum { HEADS = 2, HEAD_DIM = 64, QKV_WIDTH = (HEADS + 2) * HEAD_DIM, PAGE_BYTES = 4 * PAGE_TOKENS * HEAD_DIM };
static const int32_t BATCHES[] = {1, 2, 3, 4, 7, 8, MAX_ROWS};

struct crosscheck {
    _Alignas(CACHE_LINE) uint8_t blocks[MATRIX_BYTES], weights[MATRIX_BYTES], page[PAGE_BYTES];
    float x[MAX_ROWS * PANEL_COLUMNS], out[MAX_ROWS * HEADS * HEAD_DIM];
    uint16_t codebook[2048];
    uint32_t noise;
    uint64_t digest;  // of every output so far
};

static int32_t next_noise(struct crosscheck *check) {
    return (int32_t)(check->noise = check->noise * 1664525 + 1013904223);
}

static bool run(struct device *device, enum op_kind kind, const void *args) {
    return treadle_run(device, &(struct op){kind, args}, 1);
}

static void digest_outputs(struct crosscheck *check, int count) {
    for (int i = 0; i < count; i++) check->digest = (check->digest ^ ((uint32_t *)check->out)[i]) * 0x100000001b3;
}

// Fills the blocks with noise. Any bytes are valid so long as the floats among them are finite. The top bit of a
// float's exponent is always in an odd byte, so it is cleared there.
static void fill_blocks(struct crosscheck *check, struct layout layout) {
    for (size_t i = 0; i < MAX_STRIP_ROWS * row_bytes(layout, PANEL_COLUMNS); i++) {
        const uint8_t noise = next_noise(check) >> 24;
        if (layout.has_exponent) check->blocks[i] = i % row_block_bytes(layout) ? noise : 128;
        else check->blocks[i] = i % 2 ? noise & 0xbf : noise;
    }
}

static bool multiply(struct device *device, struct crosscheck *check, enum format format) {
    memset(check->weights, 0, MATRIX_BYTES);
    const struct matrix matrix = {check->weights, format, MAX_STRIP_ROWS, PANEL_COLUMNS, check->codebook};
    fill_blocks(check, layout_of(format));
    bool ran = run(device, OP_PACK, &(struct pack_op){matrix, check->blocks});
    for (size_t i = 0; i < sizeof BATCHES / sizeof *BATCHES; i++) {
        struct project_op op = {.out = {check->out, &BATCHES[i], MAX_STRIP_ROWS},
                                .x = {check->x, &BATCHES[i], PANEL_COLUMNS},
                                .matrices = {matrix},
                                .matrix_count = 1};
        for (int way = 0; way < (format == F16 ? 2 : 1); way++) {
            op.uses_int16 = way;
            ran &= run(device, OP_PROJECT, &op);
            digest_outputs(check, BATCHES[i] * MAX_STRIP_ROWS);
        }
    }
    return ran;
}

static bool attend(struct device *device, struct crosscheck *check, enum format format, int32_t rows) {
    _Static_assert((int)QKV_WIDTH == PANEL_COLUMNS, "the rows of x serve as Q, K and V");
    const int32_t one = 1;
    const int32_t zeros[MAX_ROWS] = {0};
    const int32_t starts[] = {0, rows};
    int32_t positions[MAX_ROWS];
    for (int i = 0; i < MAX_ROWS; i++) positions[i] = i;
    const struct batch batch = {&one, .positions = positions, .owners = zeros, .starts = starts, .pages = zeros};
    const struct cache cache = {check->page, 1, HEAD_DIM, format, format, false};
    const struct buffer qkv = {check->x, &rows, QKV_WIDTH};
    const struct buffer out = {check->out, &rows, HEADS * HEAD_DIM};
    bool ran = run(device, OP_ROPE_STORE, &(struct rope_store_op){qkv, cache, .batch = batch}) &&
               run(device, OP_ATTEND, &(struct attend_op){out, qkv, cache, 0.5f, .batch = batch});
    digest_outputs(check, rows * HEADS * HEAD_DIM);
    const struct attend_unpaged_op unpaged = {out, qkv, HEAD_DIM, 0.5f, batch, .uses_int16 = true};
    ran &= run(device, OP_ATTEND_UNPAGED, &unpaged);
    digest_outputs(check, rows * HEADS * HEAD_DIM);
    return ran;
}

// Hashes what one instruction set gives for the same inputs. False if there was no memory.
static bool digest_of(operation *const operations[OP_COUNT], uint64_t *digest) {
    struct device *device = device_open(operations, 1);
    if (!device) return false;
    struct crosscheck check = {.noise = 1};
    for (int i = 0; i < MAX_ROWS * PANEL_COLUMNS; i++) check.x[i] = next_noise(&check) * 0x1p-31f;
    for (size_t i = 0; i < sizeof check.codebook / 2; i++) check.codebook[i] = next_noise(&check) >> 16;
    bool ran = true;
    for (size_t i = 0; i < sizeof BATCHES / sizeof *BATCHES; i++)
        ran &= attend(device, &check, F16, BATCHES[i]) && attend(device, &check, Q8_0, BATCHES[i]);
    for (enum format format = 0; format < FORMAT_COUNT; format++) ran &= multiply(device, &check, format);
    treadle_close(device);
    *digest = check.digest;
    return ran;
}

bool sets_agree(operation *const one[OP_COUNT], operation *const other[OP_COUNT]) {
    uint64_t digests[2];
    return digest_of(one, &digests[0]) && digest_of(other, &digests[1]) && digests[0] == digests[1];
}
