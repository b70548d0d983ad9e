// What the kernels know of an instruction set. Its file in isa/ defines the traits that differ from these defaults,
// before it includes any kernel.
// No trait changes a result: each lane is a separate output, integer sums are exact, and a sum across lanes is always
// added in the same order.
#pragma once

#ifndef LANES  // 32-bit values in a vector
#define LANES 8
#endif

// Bytes are multiplied into two 16-bit sums a lane (matmul/sums.h). Otherwise a lane has one sum of 32 bits.
#ifndef PAIR_SUMS
#define PAIR_SUMS 0
#endif

// `i_dot` takes all of 0 to 255 as weights, and no negative ones. So signed levels are raised by 128.
#ifndef UNSIGNED_WEIGHTS
#define UNSIGNED_WEIGHTS 0
#endif

// `i_dot_int16` is one instruction.
#ifndef INT16_DOTS
#define INT16_DOTS 0
#endif

// Words can be looked up in a table that is held in registers, by `look_up_words`.
#ifndef WORD_TABLES
#define WORD_TABLES 0
#endif

// The most rows of activations that one pass over the weights serves, for quantised and for float weights.
#ifndef QUANT_TILE_ROWS
#define QUANT_TILE_ROWS 4
#endif
#ifndef FLOAT_TILE_ROWS
#define FLOAT_TILE_ROWS 6
#endif

// Where many rows share a panel, the first tile stores the weights that it unpacks, and the other tiles reuse them.
// This does not pay on a processor where a store holds up the multipliers, but unpacking runs beside them.
#ifndef UNPACKS_ONCE
#define UNPACKS_ONCE 1
#endif

// There are registers enough for a quantised tile's running totals, beside its sums.
#ifndef TOTALS_IN_REGISTERS
#define TOTALS_IN_REGISTERS 0
#endif

// How far ahead a tile prefetches: STREAM_AHEAD_BYTES, plus STREAM_AHEAD_ROW_BYTES for each of its rows. On Zen 2, a
// tile of one row is a sixth slower at 2,048 bytes ahead, and so is a tile of four rows at 512.
#ifndef STREAM_AHEAD_BYTES
#define STREAM_AHEAD_BYTES 768
#endif
#ifndef STREAM_AHEAD_ROW_BYTES
#define STREAM_AHEAD_ROW_BYTES 256
#endif

// A tile of attention is this many queries, by this many vectors of keys or of a value's dimensions.
#ifndef ATTENTION_TILE_ROWS
#define ATTENTION_TILE_ROWS 6
#endif
#ifndef ATTENTION_TILE_VECTORS
#define ATTENTION_TILE_VECTORS 2
#endif

enum { VECTOR_BYTES = 4 * LANES };

// Runs `statement` with ROWS as a constant that equals `rows`, so that each size of tile is compiled apart.
#define WITH_CONSTANT_ROWS(rows, most, statement)                                                    \
    switch (rows) {                                                                                  \
        ROWS_CASE(1, most, statement) ROWS_CASE(2, most, statement) ROWS_CASE(3, most, statement)    \
        ROWS_CASE(4, most, statement) ROWS_CASE(5, most, statement) ROWS_CASE(6, most, statement)    \
        ROWS_CASE(7, most, statement) ROWS_CASE(8, most, statement)                                  \
    }
#define ROWS_CASE(n, most, statement) \
    case n:                           \
        if (n <= (most)) {            \
            enum { ROWS = n };        \
            statement;                \
        }                             \
        break;
