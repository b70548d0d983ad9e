// The attention entries of each instruction set's dispatch table (see isa/).
#pragma once

#include "attention/attend.h"
#include "attention/rope_store.h"
#include "attention/unpaged.h"

#define ATTENTION_OPERATIONS                                                                                    \
    [OP_ROTATE] = run_rotate, [OP_ROPE_STORE] = run_rope_store, [OP_FETCH] = run_fetch, [OP_ATTEND] = run_attend, \
    [OP_ATTEND_UNPAGED] = run_attend_unpaged
