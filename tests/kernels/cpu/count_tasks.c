// Counts the tasks in each loop of one step of a model of Llama-3.1-8B's shape. Link with --wrap=pool_for.
//
//     count_tasks THREADS SEQUENCES ROWS_PER_SEQUENCE CONTEXT
//
// It prints a line for each instruction set and operation: their names, and then each loop's count. No task is run.
#include <stdio.h>
#include <stdlib.h>

#include "runtime/device.h"

enum { WIDTH = 4096, INNER = 14336, VOCAB = 128256, KV_HEADS = 8, DIM = 128, KV_WIDTH = KV_HEADS * DIM };
enum { MAX_ROWS = 4096 };

static bool is_counting;

void __real_pool_for(struct pool *pool, int count, pool_task *task, const void *context);

void __wrap_pool_for(struct pool *pool, int count, pool_task *task, const void *context) {
    if (is_counting) printf(" %d", count);
    else __real_pool_for(pool, count, task, context);
}

static void count(struct device *device, const char *set, const char *name, enum op_kind kind, const void *args) {
    printf("%s %s", set, name);
    is_counting = true;
    if (!treadle_run(device, &(struct op){kind, args}, 1)) abort();
    is_counting = false;
    puts("");
}

static struct matrix matrix(int rows, int columns) { return (struct matrix){NULL, Q4_K, rows, columns, NULL}; }

int main(int argc, char **argv) {
    if (argc != 5) return 2;
    const int32_t sequences = atoi(argv[2]);
    const int32_t rows_per_sequence = atoi(argv[3]);
    const int32_t context = atoi(argv[4]);
    const int32_t rows = sequences * rows_per_sequence;
    const int max_pages = (context + rows_per_sequence) / 16 + 1;
    static int32_t positions[MAX_ROWS], owners[MAX_ROWS], starts[MAX_ROWS];
    int32_t *pages = malloc(sizeof *pages * sequences * max_pages);
    for (int i = 0; i < sequences * max_pages; i++) pages[i] = i;
    for (int i = 0; i < rows; i++) {
        positions[i] = context + i % rows_per_sequence;
        owners[i] = i / rows_per_sequence;
    }
    for (int i = 0; i <= sequences; i++) starts[i] = i * rows_per_sequence;
    const struct batch batch = {&sequences, NULL, positions, owners, starts, pages, max_pages, .max_tokens = rows};
    const struct cache cache = {NULL, KV_HEADS, DIM, F16, F16, false};
    const struct buffer x = {NULL, &rows, WIDTH};
    const struct buffer qkv = {NULL, &rows, WIDTH + 2 * KV_WIDTH};
    const struct buffer inner = {NULL, &rows, INNER};
    const struct buffer last = {NULL, &sequences, WIDTH};
    const struct buffer logits = {NULL, &sequences, VOCAB};

    const char *set;
    for (int i = 0; (set = treadle_instruction_set(i)); i++) {
        struct device *device = treadle_open(set, atoi(argv[1]));
#define COUNT(name, kind, type, ...) count(device, set, name, kind, &(struct type){__VA_ARGS__})
#define PROJECT(name, from, to, ...) COUNT(name, OP_PROJECT, project_op, .out = to, .x = from, .matrices = __VA_ARGS__)
        PROJECT("qkv", x, qkv, {matrix(WIDTH, WIDTH), matrix(KV_WIDTH, WIDTH), matrix(KV_WIDTH, WIDTH)},
                .matrix_count = 3);
        COUNT("rope", OP_ROPE_STORE, rope_store_op, qkv, cache, .batch = batch);
        COUNT("attend", OP_ATTEND, attend_op, x, qkv, cache, .batch = batch);
        PROJECT("output", x, x, {matrix(WIDTH, WIDTH)}, .matrix_count = 1);
        PROJECT("gated", x, inner, {matrix(INNER, WIDTH), matrix(INNER, WIDTH)}, 2, .mode = PROJECT_GATED);
        PROJECT("down", inner, x, {matrix(WIDTH, INNER)}, .matrix_count = 1);
        PROJECT("logits", last, logits, {matrix(VOCAB, WIDTH)}, .matrix_count = 1);
        COUNT("top_k", OP_TOP_K, top_k_op, {NULL, VOCAB, NULL, sequences}, .k = 128);
        treadle_close(device);
    }
    return 0;
}
