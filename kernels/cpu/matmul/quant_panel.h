// One panel of quantised weights times any number of rows, which it cuts into the tiles of quant_tile.h.
#pragma once

#include "matmul/quant_tile.h"

// The prefetching of a panel's only tile, which reads the weights as one stream.
INLINE struct prefetch_plan stream_prefetch(struct layout layout, int rows) {
    return (struct prefetch_plan){stream_ahead(rows), bytes_per_unit(layout), bytes_per_unit(layout)};
}

// How many of these rows can share the next tile, or 0 if the first row's panel has `may_overflow` set.
INLINE int next_tile(struct layout layout, const struct panel *x, int rows) {
    if (can_overflow(layout))
        UNROLL for (int r = 0; r < QUANT_TILE_ROWS; r++)
            if (r == rows || __builtin_expect(x[r].may_overflow, 0)) return r;
    return UNPACKS_ONCE ? min_int(rows, QUANT_TILE_ROWS) : next_tile_rows(rows, QUANT_TILE_ROWS);
}

// totals[r] += the panel's weights · x[r], a tile at a time. A row that may overflow gets a slower tile to itself.
// Tiles that UNPACK prefetch the weights as one stream, and those that REUSE them prefetch nothing.
INLINE void multiply_tiles(struct layout safe_layout, enum source source, const uint8_t *weights,
                           struct unpacked *unpacked, int units, const struct panel *x, int rows,
                           vfloat totals[][HALVES]) {
    const struct layout layout = with_fast_sums(safe_layout);
#define TILE(layout, rows)                                                        \
    quant_tile(layout, rows, source, weights, unpacked, x + r, units, totals + r, \
               source == UNPACK ? stream_prefetch(layout, rows) : (struct prefetch_plan){0})
    for (int r = 0, count; r < rows; r += max_int(count, 1)) {
        count = next_tile(layout, x + r, rows - r);
        if (can_overflow(layout) && !count) TILE(safe_layout, 1);
        else WITH_CONSTANT_ROWS(count, QUANT_TILE_ROWS, TILE(layout, ROWS))
    }
#undef TILE
}

#if UNPACKS_ONCE

// totals[r] += the panel's weights · x[r], for a few rows. Each tile unpacks the weights for itself.
INLINE void multiply_panel(struct layout safe_layout, const uint8_t *weights, int units, const struct panel *x,
                           int rows, vfloat totals[][HALVES]) {
    struct unpacked unpacked;
    unpack_scales(with_fast_sums(safe_layout), weights, &unpacked);
    multiply_tiles(safe_layout, UNPACK, weights, &unpacked, units, x, rows, totals);
}

#else

// totals[r] += the panel's weights · x[r], for any number of rows. Several tiles share the fetching of a later panel.
INLINE void multiply_panel(struct layout safe_layout, const uint8_t *weights, int units, const struct panel *x,
                           int rows, vfloat totals[][HALVES]) {
    const struct layout layout = with_fast_sums(safe_layout);
    struct unpacked unpacked;
    unpack_scales(layout, weights, &unpacked);
    const int tiles = divide_up(rows, QUANT_TILE_ROWS);
    const int tile_prefetch_bytes = divide_up(bytes_per_unit(layout), tiles);
    const size_t ahead =
        tiles == 1 ? (size_t)stream_ahead(rows) : strip_bytes(layout, PANEL_COLUMNS) + STREAM_AHEAD_BYTES;
    struct prefetch_plan fetch = {ahead, tile_prefetch_bytes, tile_prefetch_bytes};
    for (int r = 0, count; r < rows; r += count, fetch.offset += tile_prefetch_bytes * units) {
        count = next_tile(layout, x + r, rows - r);
        WITH_CONSTANT_ROWS(count, QUANT_TILE_ROWS,
                           quant_tile(layout, ROWS, UNPACK, weights, &unpacked, x + r, units, totals + r, fetch))
    }
}

#endif

// As `multiply_panel`, with UNPACKS_ONCE, for rows that fill two or more tiles exactly. They share what one unpacks.
INLINE void multiply_shared_panel(struct layout safe_layout, const uint8_t *weights, int units, const struct panel *x,
                                  int rows, vfloat totals[][HALVES]) {
    const struct layout layout = with_fast_sums(safe_layout);
    struct unpacked unpacked;
    unpack_scales(layout, weights, &unpacked);
#define TILE(layout, first, rows, source, ...) \
    quant_tile(layout, rows, source, weights, &unpacked, x + (first), units, totals + (first), __VA_ARGS__)
    // The first two or four tiles share the prefetching of the next panel, since one tile is too short to do it all.
    const int unit_share = bytes_per_unit(layout);
    const int pace = unit_share / (rows >= 4 * QUANT_TILE_ROWS ? 4 : 2);
    const int tile_prefetch_bytes = pace * PANEL_UNITS;
    const int next = strip_bytes(layout, units * UNIT_COLUMNS);
    const int last = next + strip_bytes(layout, PANEL_COLUMNS) - tile_prefetch_bytes;
    int ahead = 0;  // Where the last tile prefetched. It is 0 until a tile has unpacked the panel.
    for (int r = 0; r < rows; r += QUANT_TILE_ROWS) {
        if (__builtin_expect(next_tile(layout, x + r, QUANT_TILE_ROWS) < QUANT_TILE_ROWS, 0)) {
            NO_UNROLL for (int row = r; row < r + QUANT_TILE_ROWS; row++)
                if (x[row].may_overflow) TILE(safe_layout, row, 1, UNPACK, stream_prefetch(layout, 1));
                else TILE(layout, row, 1, UNPACK, stream_prefetch(layout, 1));
        } else if (ahead) {
            ahead = min_int(ahead + tile_prefetch_bytes, last);
            TILE(layout, r, QUANT_TILE_ROWS, REUSE, (struct prefetch_plan){ahead, pace, unit_share / 2});
        } else {
            ahead = next;
            TILE(layout, r, QUANT_TILE_ROWS, UNPACK_AND_KEEP, (struct prefetch_plan){ahead, pace, unit_share});
        }
    }
#undef TILE
}
