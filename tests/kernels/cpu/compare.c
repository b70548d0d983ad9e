// Runs every operation on each instruction set that the processor has, and checks that the results have the very
// bits of the portable kernels'. Needs no Python, so it runs cross-compiled under an emulator. Prints the sets' names.
#include <stdio.h>
#include <stdlib.h>

#include "formats/layout.h"

enum { ROWS = 150, WIDTH = 512, OUT = 43, HEADS = 6, KV_HEADS = 2, DIM = 40, PAGES = 10, VOCAB = 5003, K = 40 };

static uint64_t state;

static uint32_t next(void) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return state >> 32;
}

static float *random_floats(size_t count, float size) {
    float *values = malloc(count * sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = (int32_t)next() * 0x1p-31f * size;
    return values;
}

static void run(struct device *device, enum op_kind kind, const void *args) {
    if (!treadle_run(device, &(struct op){kind, args}, 1)) abort();
}

// No byte has bit 6 set where a float or a scale keeps the top of its exponent, so every weight is finite.
static struct matrix random_matrix(struct device *device, enum format format, int rows, int columns) {
    const size_t row_bytes = treadle_matrix_bytes(format, 16, columns) / 16;
    struct matrix matrix = {calloc(treadle_matrix_bytes(format, rows, columns), 1), format, rows, columns};
    uint8_t *blocks = malloc(rows * row_bytes);
    const size_t block = block_bytes(layout_of(format)) / STRIP_ROWS;
    for (size_t i = 0; i < rows * row_bytes; i++) {
        const size_t place = i % block;
        const bool is_top = place == 1 || place == 3 || place == block - 1 || (format == Q2_K && place == block - 3);
        blocks[i] = next() & (format == MXFP4 ? (place ? 0xff : 0x87) : is_top ? 0xbf : 0xff);
    }
    run(device, OP_PACK, &(struct pack_op){matrix, blocks});
    free(blocks);
    return matrix;
}

static void matmul(struct device *device, FILE *results) {
    float *x = random_floats(ROWS * WIDTH, 3), *norm = random_floats(WIDTH, 1), *out = random_floats(ROWS * OUT, 1);
    for (int i = 0; i < ROWS * WIDTH; i += 300) x[i] = 9;  // So that some panels are crowded, and some are not.
    for (enum format format = 0; format < FORMAT_COUNT; format++) {
        const int block = block_columns(layout_of(format)), columns = block == 1 ? 77 : block == 32 ? 352 : WIDTH;
        const struct matrix gate = random_matrix(device, format, OUT, columns);
        const struct matrix up = random_matrix(device, format, OUT, columns);
        for (int32_t rows = 1; rows <= 11; rows++) {
            run(device, OP_PROJECT, &(struct project_op){
                .out = {out, &rows, OUT}, .x = {x, &rows, columns}, .matrices = {gate, up},
                .matrix_count = rows % 3 == PROJECT_GATED ? 2 : 1, .norm = rows % 2 ? norm : NULL, .mode = rows % 3});
            fwrite(out, sizeof *out, rows * OUT, results);
        }
    }
}

// The largest sums: each row's quants are all alike and at one end of their range, and so are the activations.
static void extremes(struct device *device, FILE *results) {
    int32_t rows = 9;
    float x[9 * PANEL_COLUMNS], out[9 * STRIP_ROWS];
    for (int i = 0; i < rows * PANEL_COLUMNS; i++) x[i] = i / PANEL_COLUMNS % 2 ? 1 : -1;
    for (enum format format = Q8_0; format < FORMAT_COUNT; format++) {
        const struct layout f = layout_of(format);
        const struct matrix matrix = random_matrix(device, format, STRIP_ROWS, PANEL_COLUMNS);
        for (size_t i = 0; i < strip_bytes(f, PANEL_COLUMNS); i++) {
            const int place = i % block_bytes(f) - scale_bytes(f);
            if (place >= 0) matrix.data[i] = (uint8_t[]){0x00, 0xff, 0x7f, 0x80}[place / 4 % 4];
        }
        run(device, OP_PROJECT, &(struct project_op){
            .out = {out, &rows, STRIP_ROWS}, .x = {x, &rows, PANEL_COLUMNS}, .matrices = {matrix}, .matrix_count = 1});
        fwrite(out, sizeof out, 1, results);
    }
}

static void experts(struct device *device, FILE *results) {
    enum { EXPERTS = 3, INNER = 32 };
    int32_t rows = 13;
    const struct experts_op op = {
        .x = {random_floats(rows * PANEL_COLUMNS, 1), &rows, PANEL_COLUMNS},
        .router = {(uint8_t *)random_floats(STRIP_ROWS * PANEL_COLUMNS, 1), F32, EXPERTS, PANEL_COLUMNS},
        .gate = random_matrix(device, Q4_K, EXPERTS * INNER, PANEL_COLUMNS),
        .up = random_matrix(device, IQ4_XS, EXPERTS * INNER, PANEL_COLUMNS),
        .down = random_matrix(device, Q8_0, EXPERTS * PANEL_COLUMNS, INNER),
        .used = 2,
        .norm = random_floats(PANEL_COLUMNS, 1),
    };
    run(device, OP_EXPERTS, &op);
    fwrite(op.x.data, sizeof(float), rows * PANEL_COLUMNS, results);
}

static void attend(struct device *device, FILE *results, enum format format) {
    const int width = (HEADS + 2 * KV_HEADS) * DIM;
    int32_t rows = ROWS, one = 1, positions[ROWS], owners[ROWS] = {0}, starts[] = {0, ROWS}, pages[PAGES];
    for (int i = 0; i < ROWS; i++) positions[i] = i;
    for (int i = 0; i < PAGES; i++) pages[i] = i * 7 % PAGES;
    const struct batch batch = {&one, NULL, positions, owners, NULL, starts, pages, PAGES, NULL, ROWS};
    const struct cache cache = {calloc(PAGES, treadle_page_bytes(KV_HEADS, DIM, format, format)), KV_HEADS, DIM, format,
                                format};
    const struct buffer qkv = {random_floats(ROWS * width, 2), &rows, width};
    const struct buffer out = {random_floats(ROWS * HEADS * DIM, 1), &rows, HEADS * DIM};
    const float *norm = random_floats(DIM, 2);
    run(device, OP_ROPE_STORE,
        &(struct rope_store_op){qkv, cache, random_floats(257 * DIM, 1), DIM / 2, batch, norm, norm, 1e-5f,
                                format != F16, NULL});
    const struct attend_op plain = {.out = out, .qkv = qkv, .cache = cache, .scale = 0.3f, .batch = batch};
    struct attend_op windowed = plain;
    windowed.window = 37, windowed.cap = 2;
    for (int i = 0; i < 2; i++) {
        run(device, OP_ATTEND, i ? &windowed : &plain);
        fwrite(out.data, sizeof(float), ROWS * HEADS * DIM, results);
    }
    rows = starts[1] = 1, positions[0] = ROWS - 1;
    run(device, OP_ATTEND, &plain);
    fwrite(out.data, sizeof(float), HEADS * DIM, results);
}

static void attention(struct device *device, FILE *results) {
    attend(device, results, F16);
    attend(device, results, Q8_0);
}

static void sampling(struct device *device, FILE *results) {
    const struct logits logits = {random_floats(2 * VOCAB, 9), VOCAB, (int32_t[]){1, 0}, 2};
    logits.data[3] = NAN, logits.data[4] = -INFINITY;
    struct { int32_t tokens[2 * K], drawn[2]; float values[2 * K], totals[2], deviations[2]; } out;
    run(device, OP_TOP_K, &(struct top_k_op){.logits = logits, .k = K, .tokens = out.tokens, .values = out.values});
    run(device, OP_LOG_SUM_EXP, &(struct log_sum_exp_op){logits, out.totals});
    run(device, OP_DEVIATION, &(struct deviation_op){logits, out.deviations});
    run(device, OP_CUT,
        &(struct cut_op){logits, (int32_t[]){2000, 0}, (float[]){0.9f, 1}, (float[]){INFINITY, 4}, (int32_t[]){0, 3}});
    run(device, OP_DIVIDE, &(struct divide_op){logits, (float[]){0.7f, 2}});
    run(device, OP_DRAW, &(struct draw_op){logits, (float[]){0.3f, 0.9f}, out.drawn});
    fwrite(&out, sizeof out, 1, results);
    fwrite(logits.data, sizeof(float), 2 * VOCAB, results);
}

static char *results_of(const char *instruction_set, void (*work)(struct device *, FILE *), size_t *size) {
    char *bytes;
    FILE *results = open_memstream(&bytes, size);
    struct device *device = treadle_open(instruction_set, 3);
    state = 1;
    work(device, results);
    treadle_close(device);
    fclose(results);
    return bytes;
}

int main(int argc, char **argv) {
    void (*const works[])(struct device *, FILE *) = {matmul, extremes, experts, attention, sampling};
    const bool only_lists = argc > 1 && !strcmp(argv[1], "--list");
    int sets = 0;
    while (strcmp(treadle_instruction_set(sets), "portable")) puts(treadle_instruction_set(sets++));
    for (size_t w = 0, size; sets && !only_lists && w < sizeof works / sizeof *works; w++) {
        const char *expected = results_of("portable", works[w], &size);
        for (int set = 0; set < sets; set++) {
            const char *name = treadle_instruction_set(set), *got = results_of(name, works[w], &size);
            for (size_t i = 0; i < size; i++)
                if (got[i] != expected[i])
                    return fprintf(stderr, "%s differs in part %zu at byte %zu\n", name, w, i), 1;
        }
    }
    return 0;
}
