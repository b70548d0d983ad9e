// The operations on the KV cache, as entries of a table.
#pragma once

#include "attention/attend.h"
#include "attention/rope_store.h"

#define ATTENTION_OPERATIONS [OP_ROPE_STORE] = run_rope_store, [OP_FETCH] = run_fetch, [OP_ATTEND] = run_attend
