// Runs every operation on each instruction set that the processor has, and checks that the results have the very
// bits of the portable kernels' on one thread. Needs no Python, so it runs cross-compiled under an emulator.
//
//     compare [THREADS ...]
//
// It prints the sets' names, and with no THREADS does nothing more.
#include <stdio.h>
#include <stdlib.h>

#include "formats/layout.h"
#include "isa/sets.h"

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

// Random blocks, or with `extreme`, blocks whose quants are all alike and at one end of their range.
// No byte has bit 6 set where a float or a scale keeps the top of its exponent, so every weight is finite.
static struct matrix matrix_of(struct device *device, enum format format, int rows, int columns, bool extreme) {
    static uint16_t codebook[2048];
    for (int i = 0; i < 2048; i++) codebook[i] = i * 40503;
    const size_t row_bytes = treadle_row_bytes(format, columns);
    const size_t block = row_block_bytes(layout_of(format));
    struct matrix matrix = {calloc(treadle_matrix_bytes(format, rows, columns), 1), format, rows, columns, codebook};
    uint8_t *blocks = malloc(rows * row_bytes);
    for (size_t i = 0; i < rows * row_bytes; i++) {
        const size_t place = i % block;
        const bool is_top = place == 1 || place == 3 || place == block - 1 || (format == Q2_K && place == block - 3);
        const bool is_alike = extreme && place > 3 && place < block - (format == Q6_K ? 18 : 4);
        const uint8_t byte = is_alike ? (uint8_t[]){0x00, 0xff, 0x7f, 0x80}[i / row_bytes % 4] : next();
        blocks[i] = byte & (format == MXFP4 ? (place ? 0xff : 0x87) : is_top ? 0xbf : 0xff);
    }
    run(device, OP_PACK, &(struct pack_op){matrix, blocks});
    free(blocks);
    return matrix;
}

static struct matrix random_matrix(struct device *device, enum format format, int rows, int columns) {
    return matrix_of(device, format, rows, columns, false);
}

static void matmul(struct device *device, FILE *results) {
    float *x = random_floats(ROWS * WIDTH, 3);
    float *norm = random_floats(WIDTH, 1);
    float *out = random_floats(ROWS * OUT, 1);
    for (int i = 0; i < ROWS * WIDTH; i += 300) x[i] = 9;  // So that only some panels may overflow 16-bit sums.
    for (enum format format = 0; format < FORMAT_COUNT; format++) {
        const int block = layout_of(format).columns;
        const int columns = block == 1 ? 77 : block == 32 ? 352 : WIDTH;
        const struct matrix gate = random_matrix(device, format, OUT, columns);
        const struct matrix up = random_matrix(device, format, OUT, columns);
        for (int32_t rows = 1; rows <= 19; rows++) {
            run(device, OP_PROJECT, &(struct project_op){
                .out = {out, &rows, OUT}, .x = {x, &rows, columns}, .matrices = {gate, up},
                .matrix_count = rows % 3 == PROJECT_GATED ? 2 : 1, .norm = rows % 2 ? norm : NULL, .mode = rows % 3,
                .gating = (enum activation[]){SILU, GELU, CLAMPED_SWIGLU}[rows / 3 % 3]});
            fwrite(out, sizeof *out, rows * OUT, results);
        }
    }
    for (enum format format = F16; format <= BF16; format++) {
        const struct matrix matrix = random_matrix(device, format, OUT, PANEL_COLUMNS + 77);
        for (int32_t rows = 1; rows <= 9; rows++) {
            run(device, OP_PROJECT, &(struct project_op){.out = {out, &rows, OUT}, .x = {x, &rows, matrix.columns},
                                                         .matrices = {matrix}, .matrix_count = 1, .uses_int16 = true});
            fwrite(out, sizeof *out, rows * OUT, results);
        }
    }
}

// The largest sums: each row's quants are all alike and at one end of their range, and so are the activations.
static void extremes(struct device *device, FILE *results) {
    int32_t rows = 9;
    float x[9 * PANEL_COLUMNS], out[9 * OUT];
    for (int i = 0; i < rows * PANEL_COLUMNS; i++) x[i] = i / PANEL_COLUMNS % 2 ? 1 : -1;
    for (enum format format = Q8_0; format < FORMAT_COUNT; format++) {
        const struct matrix matrix = matrix_of(device, format, OUT, PANEL_COLUMNS, true);
        run(device, OP_PROJECT, &(struct project_op){
            .out = {out, &rows, OUT}, .x = {x, &rows, PANEL_COLUMNS}, .matrices = {matrix}, .matrix_count = 1});
        fwrite(out, sizeof out, 1, results);
    }
}

static struct columns heads_of(struct buffer buffer, int width) {
    return (struct columns){buffer.data, buffer.rows, width, buffer.width / width, width, buffer.width};
}

static struct buffer random_buffer(const int32_t *rows, int width, float size) {
    return (struct buffer){random_floats(*rows * width, size), rows, width};
}

static void write_buffer(struct buffer buffer, FILE *results) {
    fwrite(buffer.data, sizeof(float), *buffer.rows * buffer.width, results);
}

static void experts(struct device *device, FILE *results) {
    enum { EXPERTS = 6, INNER = 48 };  // So two experts share a strip of 32 rows.
    const int32_t rows = 13;
    const struct buffer routing = random_buffer(&rows, 4, 1);
    struct experts_op op = {
        random_buffer(&rows, PANEL_COLUMNS, 1), random_buffer(&rows, PANEL_COLUMNS, 1), routing,
        .gate = random_matrix(device, Q4_K, EXPERTS * INNER, PANEL_COLUMNS),
        .up = random_matrix(device, IQ4_XS, EXPERTS * INNER, PANEL_COLUMNS),
        .down = random_matrix(device, F16, EXPERTS * PANEL_COLUMNS, INNER),
        .gating = SILU,
    };
    for (int i = 0; i < 3; i++) {
        run(device, OP_ROUTE, &(struct route_op){routing, random_buffer(&rows, EXPERTS, 3), i == 1, i < 2, 1.5f,
                                                 i ? 3 : 1, i ? 2 : 1, i ? random_floats(EXPERTS, 1) : NULL, NULL});
        run(device, OP_EXPERTS, &op);
        write_buffer(op.out, results);
        op.gating = CLAMPED_SWIGLU;
        op.gate_bias = op.up_bias = op.down_bias = random_floats(EXPERTS * PANEL_COLUMNS, 1);
    }
    const struct buffer out = random_buffer(&rows, EXPERTS * INNER, 1);
    const struct columns heads = heads_of(random_buffer(&rows, EXPERTS * PANEL_COLUMNS, 1), PANEL_COLUMNS);
    run(device, OP_PROJECT_HEADS, &(struct project_heads_op){heads_of(out, INNER), heads, op.gate});
    write_buffer(out, results);
}

static void elementwise(struct device *device, FILE *results) {
    const int32_t rows = 3;
    const struct buffer out = random_buffer(&rows, 2 * OUT, 1);
    const struct columns x = heads_of(random_buffer(&rows, 2 * OUT, 9), OUT);
    for (enum activation activation = IDENTITY; activation <= TANH; activation++) {
        run(device, OP_COMBINE, &(struct combine_op){heads_of(out, OUT), x, activation % 3, activation, 0.7f});
        write_buffer(out, results);
        const float *bias = activation % 2 ? random_floats(OUT, 1) : NULL;
        run(device, OP_NORMALIZE,
            &(struct normalize_op){heads_of(out, OUT), x, random_floats(OUT, 1), bias, 1e-5f, activation % 4 < 2});
        write_buffer(out, results);
    }
}

// Two packed adapters, of ranks 20 and 3 on two targets, which eleven rows use alone, together and not at all.
static void lora(struct device *device, FILE *results) {
    enum { ROWS = 11, COLUMNS = 70, HEIGHT = 1043, B_LINES = 66 * 20, LINES = 1 + 2 * COLUMNS + B_LINES, WIDTH = 1536 };
    const int32_t rows = ROWS;
    const int32_t one = 0x3f800000;  // as a float
    uint16_t *pool = malloc(2 * LINES * 32);
    for (int i = 0; i < 2 * LINES * 16; i++) pool[i] = next() & 0xb7ff;
    for (int adapter = 0; adapter < 2; adapter++) {
        const int32_t table[] = {adapter ? 3 : 20, 1, 1 + 2 * COLUMNS, one, adapter ? 0 : 17, 1, 1 + 2 * COLUMNS, one};
        memcpy(pool + adapter * LINES * 16, table, sizeof table);
    }
    const int32_t uses[3][16] = {{0, one, LINES, one, -1}, {-1}, {LINES, one, -1}};
    const int32_t owners[ROWS] = {0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 2};
    const int32_t tokens[ROWS] = {69, 3, 0, 17};
    const struct lora adapters = {(uint8_t *)pool, uses[0], owners, NULL, {0, 1}, {HEIGHT, 5}, 2};
    const struct buffer x = random_buffer(&rows, COLUMNS, 1);
    const struct buffer low_rank = random_buffer(&rows, WIDTH, 1);
    const struct buffer out = random_buffer(&rows, HEIGHT + 5, 1);
    for (int looks_up = 0; looks_up < 2; looks_up++) {
        const struct lora_shrink_op shrink = {low_rank, adapters, heads_of(x, COLUMNS), looks_up ? tokens : NULL, 0.7f};
        run(device, OP_LORA_SHRINK, &shrink);
        run(device, OP_LORA_EXPAND, &(struct lora_expand_op){low_rank, adapters, out, NULL, looks_up});
    }
    write_buffer(out, results);
    free(pool);
    free(x.data);
    free(low_rank.data);
}

static void recurrent(struct device *device, FILE *results) {
    enum { HEAD_DIM = 64, CHANNELS = 4 * HEAD_DIM };  // One key head and two value heads.
    const int32_t rows = 5, two = 2, starts[] = {0, 4, 5}, sources[] = {-1, 2}, targets[] = {-1, 0, -1, 1, 2};
    const struct batch batch = {&two, .starts = starts, .source_slots = sources, .target_slots = targets};
    const struct buffer qkv = random_buffer(&rows, CHANNELS, 1), out = random_buffer(&rows, 2 * HEAD_DIM, 1);
    const struct state inputs = {random_floats(3 * 3 * CHANNELS, 1), 3 * CHANNELS};
    const struct state state = {random_floats(3 * 2 * HEAD_DIM * HEAD_DIM, 1), 2 * HEAD_DIM * HEAD_DIM};
    run(device, OP_CONVOLVE, &(struct convolve_op){qkv, heads_of(random_buffer(&rows, CHANNELS, 2), CHANNELS),
                                                   random_floats(4 * CHANNELS, 1), inputs, batch, SILU});
    run(device, OP_DELTA_NET, &(struct delta_net_op){out, qkv, heads_of(random_buffer(&rows, 4, 2), 4), state, batch, 1,
                                                     2, HEAD_DIM, true, (float[]){-1, -0.1f}, (float[]){1, -1}});
    write_buffer(out, results);
    fwrite(state.data, sizeof(float), 3 * state.width, results);
}

static void attend(struct device *device, FILE *results, enum format format, bool is_latent) {
    const int dim = is_latent ? 48 : DIM;
    const int width = (HEADS + (is_latent ? 1 : 2) * KV_HEADS) * dim;
    int32_t rows = ROWS;
    int32_t one = 1;
    int32_t positions[ROWS];
    int32_t owners[ROWS] = {0};
    int32_t starts[] = {0, ROWS};
    int32_t pages[PAGES];
    for (int i = 0; i < ROWS; i++) positions[i] = i;
    for (int i = 0; i < PAGES; i++) pages[i] = i * 7 % PAGES;
    const struct batch batch = {&one, NULL, positions, owners, starts, pages, PAGES, .max_tokens = ROWS};
    struct cache cache = {NULL, KV_HEADS, dim, format, format, is_latent};
    cache.data = calloc(PAGES, treadle_page_bytes(&cache));
    const struct buffer qkv = random_buffer(&rows, width, 2), out = random_buffer(&rows, HEADS * dim, 1);
    const float *norm = random_floats(dim, 2);
    const struct rope rope = {random_floats(257 * dim, 1), dim / 2, .halves = format != F16};
    run(device, OP_ROPE_STORE, &(struct rope_store_op){qkv, cache, rope, batch, norm, norm, norm, 1e-5f});
    if (!is_latent) {
        run(device, OP_ATTEND_UNPAGED, &(struct attend_unpaged_op){out, qkv, dim, 0.3f, batch, .window = 9});
        write_buffer(out, results);
        run(device, OP_ATTEND_UNPAGED, &(struct attend_unpaged_op){out, qkv, dim, 0.3f, batch, .uses_int16 = true});
        write_buffer(out, results);
    }
    const struct attend_op plain = {.out = out, .qkv = qkv, .cache = cache, .scale = 0.3f, .batch = batch};
    struct attend_op windowed = plain;
    windowed.window = 37;
    windowed.cap = 2;
    windowed.sinks = random_floats(HEADS, 4);
    for (int i = 0; i < 2; i++) {
        run(device, OP_ATTEND, i ? &windowed : &plain);
        write_buffer(out, results);
    }
    rows = starts[1] = 1;
    positions[0] = ROWS - 1;
    run(device, OP_ATTEND, &plain);
    write_buffer(out, results);
}

static void attention(struct device *device, FILE *results) {
    attend(device, results, F16, false);
    attend(device, results, Q8_0, false);
    attend(device, results, F16, true);
}

static void sampling(struct device *device, FILE *results) {
    const struct logits logits = {random_floats(2 * VOCAB, 9), VOCAB, (int32_t[]){1, 0}, 2};
    logits.data[3] = NAN;
    logits.data[4] = -INFINITY;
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

static void (*const WORKS[])(struct device *, FILE *) = {matmul, extremes, experts, elementwise, lora,
                                                         recurrent, attention, sampling};
enum { WORK_COUNT = sizeof WORKS / sizeof *WORKS };

// AVX-512's traits over the portable vectors, if portable_16.c is linked in.
extern operation *const portable_16_operations[OP_COUNT] __attribute__((weak));

static struct device *open_set(const char *name, int threads) {
    if (strcmp(name, "portable-16")) return treadle_open(name, threads);
    static operation *operations[OP_COUNT];
    for (int kind = 0; kind < OP_COUNT; kind++)
        operations[kind] = portable_16_operations[kind] ? portable_16_operations[kind] : portable_operations[kind];
    return device_open(operations, threads);
}

static char *results_of(const char *name, int threads, int work, size_t *size) {
    char *bytes;
    FILE *results = open_memstream(&bytes, size);
    struct device *device = open_set(name, threads);
    state = 1;
    WORKS[work](device, results);
    treadle_close(device);
    fclose(results);
    return bytes;
}

static void check(const char *name, int threads) {
    static const char *expected[WORK_COUNT];
    for (int work = 0; work < WORK_COUNT; work++) {
        size_t size;
        if (!expected[work]) expected[work] = results_of("portable", 1, work, &size);
        const char *got = results_of(name, threads, work, &size);
        for (size_t i = 0; i < size; i++)
            if (got[i] != expected[work][i]) {
                fprintf(stderr, "%s on %d threads differs in part %d at byte %zu\n", name, threads, work, i);
                exit(1);
            }
    }
}

int main(int argc, char **argv) {
    for (int set = 0, is_last = false; !is_last; set++) {
        const char *name = treadle_instruction_set(set);
        is_last = !strcmp(name, "portable");
        if (is_last && !portable_16_operations) break;
        if (is_last) name = "portable-16";
        puts(name);
        for (int i = 1; i < argc; i++) check(name, atoi(argv[i]));
    }
    return 0;
}
