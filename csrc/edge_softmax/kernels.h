// api.h describes the arguments.
#pragma once

#include <limits>

#include "core/dispatch.h"
#include "edge_softmax/api.h"

namespace graphfuse {

GRAPHFUSE_DECLARE_KERNEL(edge_softmax, const Layout&, const void* /*score*/, const void* /*grad*/,
                         void* /*out*/)

}  // namespace graphfuse
