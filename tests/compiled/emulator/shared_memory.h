// Shared memory. Each byte remembers who used it, so that a missing barrier is found whichever
// thread happens to run first.
#pragma once

#include "global_memory.h"

// One lane's access to shared memory.
struct SharedPort {
  Warp& warp;
  const Instruction& in;
  int lane;

  SharedByte* locate(int address_register, u32 size) const {
    std::vector<SharedByte>& shared = warp.program.shared;
    const s32 address = warp.values(address_register)[lane] + in.offset;
    if (address < 0 || address + size > shared.size()) {
      warp.fail("SharedOutOfBounds", in, lane, "%u bytes at offset %d, and the program has %zu",
                size, address, shared.size());
    }
    if (address % size) {
      warp.fail("Misaligned", in, lane, "%u bytes at offset %d of shared memory", size, address);
    }
    return &shared[address];
  }

  // Whether `earlier` was by another thread, with no barrier since that both took part in.
  // Lanes of a warp count too: from sm_70 on they need not run in step.
  bool races_with(const Access& earlier) const {
    if (earlier.time < warp.program.synced_at) return false;
    if (earlier.several_warps || earlier.thread / kLanes != warp.index) return true;
    if (earlier.time < warp.synced_at) return false;
    return earlier.several_lanes || earlier.thread != warp.thread(lane);
  }

  void require_barrier(const SharedByte& byte, const Access& earlier, const char* hazard) const {
    if (!races_with(earlier)) return;
    warp.fail("MissingBarrier", in, lane, "%s of shared byte %td by thread %d%s at line %d", hazard,
              &byte - warp.program.shared.data(), earlier.thread,
              earlier.several_lanes ? " and others" : "", earlier.line);
  }

  void record(Access& access) const {
    if (races_with(access)) {
      access.several_lanes = true;
      access.several_warps |= access.thread / kLanes != warp.index;
      access.time = warp.program.clock;
    } else {
      access = {warp.program.clock, in.line, s16(warp.thread(lane))};
    }
  }

  // A value that is only partly unwritten may be half padding. It is not poison, but has 0xFF
  // there.
  [[gnu::noinline]] u64 read(SharedByte* bytes, int size, Mask& poisoned) const {
    u64 value = 0;
    bool poison = true;
    for (int i = 0; i < size; ++i) {
      require_barrier(bytes[i], bytes[i].written, "a read after a write");
      record(bytes[i].read);
      value |= u64(bytes[i].value) << 8 * i;
      poison &= bytes[i].poison;
    }
    poisoned |= Mask(poison) << lane;
    return value;
  }

  [[gnu::noinline]] void write(SharedByte* bytes, int size, int value_register,
                               int shift = 0) const {
    const bool poison = has(warp.poison[value_register], lane);
    u64 value = poison ? ~u64(0) : warp.values(value_register)[lane] >> shift;
    for (SharedByte* byte = bytes; byte < bytes + size; ++byte, value >>= 8) {
      require_barrier(*byte, byte->read, "a write after a read");
      // Threads that hold copies of an element all store it, which is harmless.
      if (byte->value != u8(value)) require_barrier(*byte, byte->written, "a write after a write");
      record(byte->written);
      byte->value = value;
      byte->poison = poison;
    }
  }
};

template <class T, int kCount>
void load_shared(Warp& warp, const Instruction& in, Mask active) {
  warp.require_defined(in, in.operand[kCount], active, "the address");
  Mask poisoned[kCount] = {};
  for_lanes(active, [&](int lane) {
    SharedPort port{warp, in, lane};
    SharedByte* bytes = port.locate(in.operand[kCount], kCount * sizeof(T));
    for (int i = 0; i < kCount; ++i, bytes += sizeof(T)) {
      warp.values(in.operand[i])[lane] = T(port.read(bytes, sizeof(T), poisoned[i]));
    }
  });
  for (int i = 0; i < kCount; ++i) warp.set_poison(in.operand[i], active, poisoned[i]);
}

template <class T, int kCount>
void store_shared(Warp& warp, const Instruction& in, Mask active) {
  warp.require_defined(in, in.operand[0], active, "the address");
  for_lanes(active, [&](int lane) {
    SharedPort port{warp, in, lane};
    SharedByte* bytes = port.locate(in.operand[0], kCount * sizeof(T));
    for (int i = 1; i <= kCount; ++i, bytes += sizeof(T))
      port.write(bytes, sizeof(T), in.operand[i]);
  });
}

// ldmatrix and stmatrix move 8 x 8 matrices of 16-bit elements. Lane 8 m + r gives the address of
// row r of matrix m, and lane 4 r + c holds columns 2 c and 2 c + 1 of row r of each matrix.
struct Matrices {
  SharedByte* rows[kLanes];
  bool transposed;

  Matrices(Warp& warp, const Instruction& in, Mask active, int address, int count, bool transposed)
      : transposed(transposed) {
    if (active != kAllLanes) {
      warp.fail("Divergence", in, first_lane(~active), "the whole warp must take part");
    }
    warp.require_defined(in, address, kAllLanes >> (kLanes - 8 * count), "the address");
    for (int lane = 0; lane < 8 * count; ++lane) {
      rows[lane] = SharedPort{warp, in, lane}.locate(address, 16);
    }
  }

  SharedByte* element(int matrix, int lane, int half) const {
    int row = lane / 4, column = 2 * (lane % 4) + half;
    if (transposed) std::swap(row, column);
    return rows[8 * matrix + row] + 2 * column;
  }
};

template <int kCount, bool kTransposed>
void load_matrices(Warp& warp, const Instruction& in, Mask active) {
  const Matrices matrices(warp, in, active, in.operand[kCount], kCount, kTransposed);
  for (int matrix = 0; matrix < kCount; ++matrix) {
    Mask low_poison = 0, high_poison = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      SharedPort port{warp, in, lane};
      u64 low = port.read(matrices.element(matrix, lane, 0), 2, low_poison);
      u64 high = port.read(matrices.element(matrix, lane, 1), 2, high_poison);
      warp.values(in.operand[matrix])[lane] = high << 16 | low;
    }
    warp.poison[in.operand[matrix]] = low_poison & high_poison;
  }
}

template <int kCount, bool kTransposed>
void store_matrices(Warp& warp, const Instruction& in, Mask active) {
  const Matrices matrices(warp, in, active, in.operand[0], kCount, kTransposed);
  for (int matrix = 0; matrix < kCount; ++matrix) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int half = 0; half < 2; ++half) {
        SharedPort{warp, in, lane}.write(matrices.element(matrix, lane, half), 2,
                                         in.operand[matrix + 1], 16 * half);
      }
    }
  }
}

template <int kCount>
void define_matrices() {
  const std::string shape = "matrix.sync.aligned.m8n8.x" + std::to_string(kCount);
  auto form = [](Handler run) { return Form{run, kCount + 1, Flow::kWholeWarp}; };
  define("ld" + shape + ".shared.b16", form(load_matrices<kCount, false>));
  define("st" + shape + ".shared.b16", form(store_matrices<kCount, false>));
  define("ld" + shape + ".trans.shared.b16", form(load_matrices<kCount, true>));
  define("st" + shape + ".trans.shared.b16", form(store_matrices<kCount, true>));
}

inline void define_shared_memory() {
  for_memory_types([]<class T>(T, const char* types) {
    define("ld.shared", types, {load_shared<T, 1>, 2});
    define("st.shared", types, {store_shared<T, 1>, 2});
    define("ld.shared.v2", types, {load_shared<T, 2>, 3});
    define("st.shared.v2", types, {store_shared<T, 2>, 3});
    if constexpr (sizeof(T) < 8) {
      define("ld.shared.v4", types, {load_shared<T, 4>, 5});
      define("st.shared.v4", types, {store_shared<T, 4>, 5});
    }
  });
  define_matrices<1>();
  define_matrices<2>();
  define_matrices<4>();
}
