// The recurrent layers' entries of each instruction set's dispatch table (see isa/).
#pragma once

#include "recurrent/convolve.h"
#include "recurrent/delta_net.h"

#define RECURRENT_OPERATIONS [OP_CONVOLVE] = run_convolve, [OP_DELTA_NET] = run_delta_net
