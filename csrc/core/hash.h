// Random bits from a counter, so that backward can draw a mask again instead of storing it.
#pragma once

#include <cstdint>

namespace graphfuse {

inline uint32_t scramble(uint32_t bits) {
  for (int round = 0; round < 2; ++round) bits = (bits ^ (bits >> 16)) * 0x45D9F3Bu;
  return bits ^ (bits >> 16);
}

}  // namespace graphfuse
