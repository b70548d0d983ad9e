// Every kernel, compiled against the vectors that the including file chose, as the table named OPERATIONS.
#include "attention/attend.h"
#include "matmul/experts.h"
#include "matmul/project.h"
#include "attention/rope_store.h"
#include "sampling/row_edits.h"
#include "sampling/top_k.h"
#include "sampling/wide_rows.h"

operation *const OPERATIONS[OP_COUNT] = {
    [OP_PACK] = run_pack,
    [OP_EMBED] = run_embed,
    [OP_GATHER] = run_gather,
    [OP_SCALE] = run_scale,
    [OP_ADD_NORMED] = run_add_normed,
    [OP_PROJECT] = run_project,
    [OP_EXPERTS] = run_experts,
    [OP_ROPE_STORE] = run_rope_store,
    [OP_FETCH] = run_fetch,
    [OP_ATTEND] = run_attend,
    [OP_GUIDE] = run_guide,
    [OP_MASK] = run_mask,
    [OP_EDIT] = run_edit,
    [OP_DIVIDE] = run_divide,
    [OP_DEVIATION] = run_deviation,
    [OP_LOG_SUM_EXP] = run_log_sum_exp,
    [OP_TOP_K] = run_top_k,
    [OP_CUT] = run_cut,
    [OP_DRAW] = run_draw,
};
