// The operations on logits, as entries of a table.
#pragma once

#include "sampling/row_edits.h"
#include "sampling/top_k.h"
#include "sampling/wide_rows.h"

_Static_assert(LANES == 8, "these sum across eight lanes, so a wider set takes them from a narrower one");

#define SAMPLING_OPERATIONS                                                                               \
    [OP_GUIDE] = run_guide, [OP_MASK] = run_mask, [OP_EDIT] = run_edit, [OP_DIVIDE] = run_divide,         \
    [OP_DEVIATION] = run_deviation, [OP_LOG_SUM_EXP] = run_log_sum_exp, [OP_TOP_K] = run_top_k, [OP_CUT] = run_cut, \
    [OP_DRAW] = run_draw
