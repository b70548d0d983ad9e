// The operations that depend on how weights lie in memory, and the small ones beside them, as entries of a table.
#pragma once

#include "formats/pack.h"
#include "matmul/experts.h"
#include "matmul/project.h"

#define MATMUL_OPERATIONS                                                                         \
    [OP_PACK] = run_pack, [OP_EMBED] = run_embed, [OP_GATHER] = run_gather, [OP_SCALE] = run_scale, \
    [OP_ADD_NORMED] = run_add_normed, [OP_PROJECT] = run_project, [OP_EXPERTS] = run_experts
