// The traits of AVX-512 with VNNI, whose 32 registers hold 16 lanes each. The tests compile them over plain C too.
#pragma once

#define LANES 16
#define UNSIGNED_WEIGHTS 1
#define INT16_DOTS 1
#define QUANT_TILE_ROWS 6
#define UNPACKS_ONCE 0
#define TOTALS_IN_REGISTERS 1
#define FLOAT_TILE_ROWS 8
#define STREAM_AHEAD_BYTES 5632  // On Zen 5, one row is an eighth slower at 2,048 bytes, and four rows a third.
#define STREAM_AHEAD_ROW_BYTES 1024
#define ATTENTION_TILE_VECTORS 4
