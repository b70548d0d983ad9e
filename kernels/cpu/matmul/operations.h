// The matmul entries of each instruction set's dispatch table (see isa/). They are the operations that depend on how
// weights lie in memory.
#pragma once

#include "formats/pack.h"
#include "matmul/experts.h"
#include "matmul/heads.h"
#include "matmul/lora.h"
#include "matmul/project.h"

#define MATMUL_OPERATIONS                                                                                          \
    [OP_PACK] = run_pack, [OP_EMBED] = run_embed, [OP_PROJECT] = run_project, [OP_PROJECT_HEADS] = run_project_heads, \
    [OP_EXPERTS] = run_experts, [OP_LORA_SHRINK] = run_lora_shrink, [OP_LORA_EXPAND] = run_lora_expand
