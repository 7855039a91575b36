// Attention's passes over the edges. api.h describes the arguments.
#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include "attention/api.h"
#include "core/dispatch.h"

namespace graphfuse {

GRAPHFUSE_DECLARE_KERNEL(attention_forward, const Layout&, const Attention&)
GRAPHFUSE_DECLARE_KERNEL(attention_by_source, const Layout&, const Attention&)
GRAPHFUSE_DECLARE_KERNEL(attention_by_target, const Layout&, const Attention&)

// The same for many narrow heads.
GRAPHFUSE_DECLARE_KERNEL(narrow_forward, const Layout&, const Attention&)
GRAPHFUSE_DECLARE_KERNEL(narrow_by_source, const Layout&, const Attention&)
GRAPHFUSE_DECLARE_KERNEL(narrow_by_target, const Layout&, const Attention&)

}  // namespace graphfuse
