// The operations of `SamplingBackend`, as entries of an instruction set's table.
//
// row_edits.h changes logits, full_vocabulary.h cuts and draws from whole rows, and top_k.h finds a row's candidates.
// candidates.c and history.c are not among them: they run on the host for every backend.
#pragma once

#include "sampling/full_vocabulary.h"
#include "sampling/row_edits.h"
#include "sampling/top_k.h"

_Static_assert(LANES == 8, "these sum across eight lanes, so a wider set takes them from a narrower one");

#define SAMPLING_OPERATIONS             \
    [OP_GUIDE] = run_guide,             \
    [OP_MASK] = run_mask,               \
    [OP_EDIT] = run_edit,               \
    [OP_DIVIDE] = run_divide,           \
    [OP_DEVIATION] = run_deviation,     \
    [OP_LOG_SUM_EXP] = run_log_sum_exp, \
    [OP_TOP_K] = run_top_k,             \
    [OP_CUT] = run_cut,                 \
    [OP_DRAW] = run_draw
