// A mixture of experts. Each choice of an expert by a row is a visit. Visits are sorted by expert, so that an expert's
// weights are read once for all its rows, and a row then adds up its own in order of rank.
#pragma once

#include "matmul/project.h"

enum { MAX_EXPERTS = 512, MAX_USED_EXPERTS = 16 };  // as in backend.py

struct visits {
    int expert, first, count;  // at most CHUNK_ROWS of them
};

struct mixture {
    const struct experts_op *op;
    int experts, inner_width;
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

static void prepare_visit(const void *context, int visit) {
    const struct mixture *job = context;
    const struct experts_op *op = job->op;
    const size_t width = op->x.width, place = job->places[visit];
    float *normed = job->wide + place * width;
    rms_norm(normed, op->x.data + visit / op->used * width, op->norm, width, op->epsilon);
    prepare_input(op->gate.format, &job->gate, place, normed);
    if (op->up.format != op->gate.format) prepare_input(op->up.format, &job->up, place, normed);
}

static void gate_visits(const void *context, int index) {
    const struct mixture *job = context;
    const int strips = job->inner_width / STRIP_ROWS, strip = index % strips;
    const struct visits some = job->chunks[index / strips];
    vfloat gates[CHUNK_ROWS][2], ups[CHUNK_ROWS][2];
    multiply_strip(&job->op->gate, some.expert * strips + strip, &job->gate, some.first, some.count, gates);
    multiply_strip(&job->op->up, some.expert * strips + strip, &job->up, some.first, some.count, ups);
    float *out = job->inner + (size_t)some.first * job->inner_width + strip * STRIP_ROWS;
    for (int r = 0; r < some.count; r++, out += job->inner_width)
        UNROLL for (int half = 0; half < 2; half++)
            f_store(out + 8 * half, f_mul(f_silu(gates[r][half]), ups[r][half]));
}

static void prepare_inner(const void *context, int place) {
    const struct mixture *job = context;
    prepare_input(job->op->down.format, &job->down, place, job->inner + (size_t)place * job->inner_width);
}

static void finish_visits(const void *context, int index) {
    const struct mixture *job = context;
    const int width = job->op->x.width, strips = width / STRIP_ROWS, strip = index % strips;
    const struct visits some = job->chunks[index / strips];
    vfloat totals[CHUNK_ROWS][2];
    multiply_strip(&job->op->down, some.expert * strips + strip, &job->down, some.first, some.count, totals);
    float *out = job->wide + (size_t)some.first * width + strip * STRIP_ROWS;
    for (int r = 0; r < some.count; r++, out += width) f_store(out, totals[r][0]), f_store(out + 8, totals[r][1]);
}

static void add_visits(const void *context, int row) {
    const struct mixture *job = context;
    const size_t width = job->op->x.width;
    float *x = job->op->x.data + row * width;
    for (int visit = row * job->op->used; visit < (row + 1) * job->op->used; visit++) {
        const float *out = job->wide + job->places[visit] * width;
        for (size_t i = 0; i < width; i += 8)
            f_store(x + i, f_fma(f_load(out + i), f_all(job->shares[visit]), f_load(x + i)));
    }
}

static bool run_experts(struct device *device, const void *args) {
    const struct experts_op *op = args;
    const int rows = *op->x.rows, visits = rows * op->used, width = op->x.width, experts = op->router.rows;
    const int inner_width = op->down.columns;
    if (!rows) return true;
    struct project_op route = {{NULL, op->x.rows, experts}, op->x, {op->router}, 1, op->norm, op->epsilon, .cap = 0};

    const bool is_mixed = op->up.format != op->gate.format;
    const size_t sizes[] = {
        projection_bytes(&route),
        sizeof(float) * rows * experts,
        3 * sizeof(int32_t) * visits,
        sizeof(struct visits) * (experts + visits / CHUNK_ROWS),
        sizeof(float) * visits * width,
        sizeof(float) * visits * inner_width,
        panels_bytes(op->down.format, visits, inner_width),
        panels_bytes(op->gate.format, visits, width),
        is_mixed ? panels_bytes(op->up.format, visits, width) : 0,
    };
    enum { PARTS = sizeof sizes / sizeof *sizes };
    size_t bytes = 0;
    for (int i = 0; i < PARTS; i++) bytes += whole_lines(sizes[i]);
    void *parts[PARTS] = {device_scratch(device, bytes)};
    if (!parts[0]) return false;
    for (int i = 1; i < PARTS; i++) parts[i] = (uint8_t *)parts[i - 1] + whole_lines(sizes[i - 1]);
    const struct mixture job = {
        op, experts, inner_width,
        .scores = route.out.data = parts[1],
        .chosen = parts[2], .places = (int32_t *)parts[2] + visits, .shares = (float *)parts[2] + 2 * visits,
        .chunks = parts[3], .wide = parts[4], .inner = parts[5],
        .down = {parts[5], parts[6], visits, inner_width},
        .gate = {parts[4], parts[7], visits, width},
        .up = {parts[4], parts[7 + is_mixed], visits, width},
    };

    project_in(device, &route, parts[0]);
    pool_for(device->pool, rows, choose_experts, &job);
    const int chunks = sort_visits(&job, visits);
    pool_for(device->pool, visits, prepare_visit, &job);
    pool_for(device->pool, chunks * (inner_width / STRIP_ROWS), gate_visits, &job);
    pool_for(device->pool, visits, prepare_inner, &job);
    pool_for(device->pool, chunks * (width / STRIP_ROWS), finish_visits, &job);
    pool_for(device->pool, rows, add_visits, &job);
    return true;
}
