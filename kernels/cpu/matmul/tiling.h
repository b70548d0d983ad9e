// How rows are cut into tiles, and how far ahead a tile prefetches.
#pragma once

#include "runtime/base.h"
#include "simd/traits.h"

// The size of the next tile, of `left` rows. The last two are nearly one size, since a tile of a row or two cannot
// keep the multipliers busy.
INLINE int next_tile_rows(int left, int most) { return left <= most ? left : min_int(most, (left + 1) / 2); }

// The bytes by which a tile's prefetching leads it, through weights that it reads once.
INLINE int stream_ahead(int rows) { return STREAM_AHEAD_BYTES + rows * STREAM_AHEAD_ROW_BYTES; }
