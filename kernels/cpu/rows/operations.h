// The entries of each instruction set's dispatch table (see isa/) that take a row at a time.
#pragma once

#include "rows/elementwise.h"
#include "rows/route.h"

#define ROW_OPERATIONS \
    [OP_NORMALIZE] = run_normalize, [OP_COMBINE] = run_combine, [OP_GATHER] = run_gather, [OP_ROUTE] = run_route
