#pragma once

#include <common/ptx/barrier.cuh>

inline void copy_async(void* target, const void* source, bool present) {
  *static_cast<Words<4>*>(target) = present ? *static_cast<const Words<4>*>(source) : Words<4>{};
}

template <int kBytes>
void copy_async_bytes(void* target, const void* source) {
  *static_cast<Words<kBytes / 4>*>(target) = *static_cast<const Words<kBytes / 4>*>(source);
}

template <int kPending>
void await_copies() {}

inline void commit_copies() {}
inline void tie_copies_to(Barrier&) {}
inline void prefetch_line(const void*) {}
inline void fence_async_proxy() {}

// As tests/simulator/tensor_maps.py encodes it.
struct alignas(64) TensorMap {
  u8* start;
  i64 item_bytes, layers, rows, columns, box_rows, box_columns, interleaves_halves;
  i64 unused[8];

  void prefetch() const {}
  void prefetch_box(int, int, int) const { expect_rank(3); }
  void prefetch_interleaved_box(int, int, int) const { expect_rank(4); }

  void expect_rank(int coordinates) const {
    if (start && coordinates != 3 + interleaves_halves) sim::fail("a wrong count of coordinates");
  }

  template <int kBlocks = 1>
  void copy_box(void* target, int column, int row, int layer, Barrier& barrier) const {
    expect_rank(3);
    for (int block = 0; block < kBlocks; ++block) {
      const int rank = kBlocks > 1 ? block : sim::cluster_rank();
      copy(&in_cta(*static_cast<u8*>(target), rank), column, row, layer, in_cta(barrier, rank));
    }
  }

  void copy_box_once(void* target, int column, int row, int layer, Barrier& barrier) const {
    expect_rank(3);
    copy(target, column, row, layer, barrier);
  }

  void copy_interleaved_box(void* target, int column, int row, int layer, Barrier& barrier,
                            bool) const {
    expect_rank(4);
    copy(target, column, row, layer, barrier);
  }

  // Calls visit(offset, byte) for each byte of a box: its swizzled offset in shared memory, and its
  // address in the tensor, which is null outside it.
  template <class Visit>
  void each_byte(const void* box, int column, int row, int layer, Visit visit) const {
    const i64 width = box_columns * item_bytes;
    const i64 pitch = columns * item_bytes;
    const u64 alignment = width == 16 ? 128 : 1024;  // rows of 16 bytes are not swizzled
    if (u64(box) % alignment || column * item_bytes % 16) sim::fail("a misaligned box");
    for (i64 offset = 0; offset < box_rows * width; ++offset) {
      const i64 y = row + offset / width;
      const i64 x = column * item_bytes + offset % width;
      const bool inside = layer < layers && y < rows && x < pitch;
      const i64 stored = interleaves_halves ? y / 2 + y % 2 * (rows / 2) : y;
      visit(offset ^ (offset >> 7) % (width / 16) << 4,
            inside ? start + (layer * rows + stored) * pitch + x : nullptr);
    }
  }

  void copy(void* target, int column, int row, int layer, Barrier& barrier) const {
    each_byte(target, column, row, layer, [&](i64 offset, const u8* byte) {
      static_cast<u8*>(target)[offset] = byte ? *byte : 0;
    });
    barrier.account(0, box_rows * box_columns * item_bytes);
  }

  void store_box(const void* source, int column, int row) const {
    expect_rank(3);
    each_byte(source, column, row, 0, [&](i64 offset, u8* byte) {
      if (byte) *byte = static_cast<const u8*>(source)[offset];
    });
  }
};

inline void await_box_stores() {}

inline void send_to_cta(Words<4>& target, Words<4> words, int rank, Barrier& barrier) {
  in_cta(target, rank) = words;
  in_cta(barrier, rank).account(0, sizeof(words));
}

inline void expect_bytes(Barrier& barrier, u32 bytes) {
  barrier.bytes += bytes;
}
