// How rows are cut into tiles, and how far ahead a tile prefetches.
#pragma once

#include "runtime/base.h"
#include "simd/traits.h"

// How many rows the next tile takes, when `left` rows remain. The last two tiles are nearly the same size, since a tile
// of a row or two cannot keep the multipliers busy.
INLINE int next_tile_rows(int left, int most) { return left <= most ? left : min_int(most, (left + 1) / 2); }

// How many bytes ahead a tile prefetches, when it streams through weights that it reads only once.
INLINE int stream_ahead(int rows) { return STREAM_AHEAD_BYTES + rows * STREAM_AHEAD_ROW_BYTES; }
