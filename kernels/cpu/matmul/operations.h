// The matmul entries of each instruction set's dispatch table (see isa/). They are the operations that depend on how
// weights lie in memory, and a few small ones.
#pragma once

#include "formats/pack.h"
#include "matmul/experts.h"
#include "matmul/project.h"

#define MATMUL_OPERATIONS                                                                         \
    [OP_PACK] = run_pack, [OP_EMBED] = run_embed, [OP_GATHER] = run_gather, [OP_SCALE] = run_scale, \
    [OP_ADD_NORMED] = run_add_normed, [OP_PROJECT] = run_project, [OP_EXPERTS] = run_experts
