// Activation and dropout as a pass of their own.
#pragma once

#include "core/dispatch.h"
#include "dropout/api.h"

namespace graphfuse {

GRAPHFUSE_DECLARE_KERNEL(dropout, const Epilogue&, int64_t /*first*/, const void* /*x*/,
                         const void* /*grad*/, void* /*out*/)
GRAPHFUSE_DECLARE_KERNEL(rectify, const Epilogue&, bool /*is_gradient*/, const void* /*in*/,
                         uint32_t* /*passes*/, void* /*out*/)

}  // namespace graphfuse
