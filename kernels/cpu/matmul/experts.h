// A mixture of experts. Each choice of an expert by a row is a visit. Visits are sorted by expert, so that an expert's
// weights are read once for all its rows, and a row then adds up its own in order of rank.
#pragma once

#include "matmul/project.h"

enum { MAX_EXPERTS = 512, MAX_USED_EXPERTS = 16 };  // as in kernels/backend.py

struct visits {
    int expert, first, count;  // at most CHUNK_ROWS of them
};

struct mixture {
    const struct experts_op *op;
    int experts, inner_width;
    const float *normed;      // [rows, width]
    float *scores;            // [rows, experts]
    int32_t *chosen, *places; // [rows, used] the expert, and the visit's place in the sorted order
    float *shares;            // [rows, used]
    struct visits *chunks;
    float *wide, *inner;      // by place: [visits, width], for the inputs and then the outputs; [visits, inner_width]
    struct inputs gate, up, down;
};

static void choose_experts(const void *context, int row) {
    const struct mixture *job = context;
    const int used = job->op->used;
    const float *scores = job->scores + (size_t)row * job->experts;
    int32_t *chosen = job->chosen + row * used;
    float best[MAX_USED_EXPERTS + 1], *shares = job->shares + row * used, total = 0;
    int32_t order[MAX_USED_EXPERTS + 1];
    for (int expert = 0; expert < job->experts; expert++) {
        const float score = larger_float(scores[expert], -INFINITY);
        int rank = min_int(expert, used);
        for (; rank && score > best[rank - 1]; rank--) best[rank] = best[rank - 1], order[rank] = order[rank - 1];
        best[rank] = score, order[rank] = expert;
    }
    for (int rank = 0; rank < used; rank++) total += shares[rank] = exp_of(best[rank] - best[0]);
    for (int rank = 0; rank < used; rank++) shares[rank] /= total, chosen[rank] = order[rank];
}

// Fills `places` and `chunks`, and returns the number of chunks.
static int sort_visits(const struct mixture *job, int visits) {
    int next[MAX_EXPERTS] = {0}, chunks = 0;
    for (int i = 0; i < visits; i++) next[job->chosen[i]]++;
    for (int expert = 0, first = 0; expert < job->experts; expert++) {
        const int count = next[expert];
        for (int done = 0; done < count; done += CHUNK_ROWS)
            job->chunks[chunks++] = (struct visits){expert, first + done, min_int(CHUNK_ROWS, count - done)};
        next[expert] = first, first += count;
    }
    for (int i = 0; i < visits; i++) job->places[i] = next[job->chosen[i]]++;
    return chunks;
}

// Quantises a row once, for its first visit, and copies that to its others.
static void prepare_visits(const void *context, int row) {
    const struct mixture *job = context;
    const struct experts_op *op = job->op;
    const int32_t *places = job->places + row * op->used;
    const size_t width = op->x.width;
    const float *normed = job->normed + row * width;
    const enum format formats[] = {op->gate.format, op->up.format};
    for (int m = 0; m < (formats[0] == formats[1] ? 1 : 2); m++) {
        const struct inputs *x = m ? &job->up : &job->gate;
        if (is_float(layout_of(formats[m]))) memcpy(x->floats + places[0] * width, normed, width * sizeof(float));
        else prepare_input(formats[m], x, places[0], normed, 0, width);
        for (int rank = 1; rank < op->used; rank++) copy_input(formats[m], x, places[rank], places[0]);
    }
}

// One task of a loop over the experts' matrices: a chunk of visits, and a strip of the rows of their expert.
struct expert_strip {
    struct visits visits;
    int strip;
    int column;  // that the strip's first row gives, among the expert's outputs. Negative if the strip begins earlier
};

// How many strips hold one expert's `rows`, which are whole halves. An expert may share a strip with its neighbour.
INLINE int expert_strips(int rows) { return divide_up(rows, STRIP_ROWS); }

INLINE struct expert_strip expert_strip_of(const struct mixture *job, int index, int rows) {
    const struct visits visits = job->chunks[index / expert_strips(rows)];
    const int strip = visits.expert * rows / STRIP_ROWS + index % expert_strips(rows);
    return (struct expert_strip){visits, strip, strip * STRIP_ROWS - visits.expert * rows};
}

// Writes the halves of a strip's products that are the expert's own, to `out` [visits, width].
INLINE void store_products(struct expert_strip task, vfloat products[][HALVES], float *out, int width) {
    UNROLL for (int half = 0; half < HALVES; half++) {
        const int column = task.column + half * LANES;
        for (int r = 0; column >= 0 && column < width && r < task.visits.count; r++)
            f_store(out + (size_t)(task.visits.first + r) * width + column, products[r][half]);
    }
}

static void gate_visits(const void *context, int index) {
    const struct mixture *job = context;
    const struct expert_strip task = expert_strip_of(job, index, job->inner_width);
    vfloat gates[CHUNK_ROWS][HALVES], ups[CHUNK_ROWS][HALVES];
    multiply_strip(&job->op->gate, task.strip, &job->gate, task.visits.first, task.visits.count, gates);
    multiply_strip(&job->op->up, task.strip, &job->up, task.visits.first, task.visits.count, ups);
    for (int r = 0; r < task.visits.count; r++)
        UNROLL for (int half = 0; half < HALVES; half++) gates[r][half] = f_mul(f_silu(gates[r][half]), ups[r][half]);
    store_products(task, gates, job->inner, job->inner_width);
}

static void prepare_inner(const void *context, int place) {
    const struct mixture *job = context;
    const float *values = job->inner + (size_t)place * job->inner_width;
    prepare_input(job->op->down.format, &job->down, place, values, 0, job->inner_width);
}

static void finish_visits(const void *context, int index) {
    const struct mixture *job = context;
    const struct expert_strip task = expert_strip_of(job, index, job->op->x.width);
    vfloat totals[CHUNK_ROWS][HALVES];
    multiply_strip(&job->op->down, task.strip, &job->down, task.visits.first, task.visits.count, totals);
    store_products(task, totals, job->wide, job->op->x.width);
}

static void add_visits(const void *context, int row) {
    const struct mixture *job = context;
    const size_t width = job->op->x.width;
    float *x = job->op->x.data + row * width;
    for (int visit = row * job->op->used; visit < (row + 1) * job->op->used; visit++) {
        const float *out = job->wide + job->places[visit] * width;
        for (size_t i = 0; i < width; i += LANES)
            f_store(x + i, f_fma(f_load(out + i), f_all(job->shares[visit]), f_load(x + i)));
    }
}

static bool run_experts(struct device *device, const void *args) {
    const struct experts_op *op = args;
    const int rows = *op->x.rows, visits = rows * op->used, width = op->x.width, experts = op->router.rows;
    const int inner_width = op->down.columns;
    if (!rows) return true;
    struct project_op route = {{NULL, op->x.rows, experts}, op->x, {op->router}, 1, op->norm, op->epsilon, .cap = 0};

    // The router's parts of the scratch space come first, and the first of those is the normed rows.
    enum { NORMED, SCORES = PROJECTION_PARTS, CHOSEN, PLACES, SHARES, CHUNKS, WIDE, INNER, GATE, UP, DOWN, PARTS };
    const bool is_mixed = op->up.format != op->gate.format;
    size_t sizes[PARTS] = {
        [SCORES] = sizeof(float) * rows * experts,
        [CHOSEN] = sizeof(int32_t) * visits,
        [PLACES] = sizeof(int32_t) * visits,
        [SHARES] = sizeof(float) * visits,
        [CHUNKS] = sizeof(struct visits) * (experts + visits / CHUNK_ROWS),
        [WIDE] = sizeof(float) * visits * width,
        [INNER] = sizeof(float) * visits * inner_width,
        [GATE] = panels_bytes(op->gate.format, visits, width),
        [UP] = is_mixed ? panels_bytes(op->up.format, visits, width) : 0,
        [DOWN] = panels_bytes(op->down.format, visits, inner_width),
    };
    void *parts[PARTS];
    projection_sizes(&route, sizes);
    if (!device_scratch(device, PARTS, sizes, parts)) return false;
    route.out.data = parts[SCORES];
    const struct mixture job = {
        op, experts, inner_width,
        .normed = parts[NORMED], .scores = parts[SCORES],
        .chosen = parts[CHOSEN], .places = parts[PLACES], .shares = parts[SHARES], .chunks = parts[CHUNKS],
        .wide = parts[WIDE], .inner = parts[INNER],
        .gate = {parts[WIDE], parts[GATE], visits, width},
        .up = {parts[WIDE], parts[is_mixed ? UP : GATE], visits, width},
        .down = {parts[INNER], parts[DOWN], visits, inner_width},
    };

    project_in(device, &route, parts);
    pool_for(device->pool, rows, choose_experts, &job);
    const int chunks = sort_visits(&job, visits);
    pool_for(device->pool, rows, prepare_visits, &job);
    pool_for(device->pool, chunks * expert_strips(inner_width), gate_visits, &job);
    pool_for(device->pool, visits, prepare_inner, &job);
    pool_for(device->pool, chunks * expert_strips(width), finish_visits, &job);
    pool_for(device->pool, rows, add_visits, &job);
    return true;
}
