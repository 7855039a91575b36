// What the library and the machine can do.
#pragma once

#include "core/context.h"

namespace graphfuse {

// The best Isa that this processor and its operating system support.
GRAPHFUSE_API int64_t gf_best_isa();
GRAPHFUSE_API int64_t gf_is_threaded();
// The size of the data cache at level 1 or 2, or at most 0 if the system does not say.
GRAPHFUSE_API int64_t gf_cache_bytes(int64_t level);

}  // namespace graphfuse
