// TMA on four-axis tensors, and matrix moves between shared memory and registers.
#pragma once

#include "kernels/hw/sm90_sync.cuh"

namespace foveate {

struct Coordinates {
  int row, head, batch;
};

// What lies outside the tensor arrives as zeros.
FOVEATE_INLINE void tma_load(void* to, const void* map, int column, Coordinates at, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(shared_address(to)),
      "l"(map), "r"(done.address()), "r"(column), "r"(at.row), "r"(at.head), "r"(at.batch)
      : "memory");
}

// Addresses and size are multiples of 16.
FOVEATE_INLINE void bulk_load(void* to, const void* from, u32 bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(done.address())
      : "memory");
}

FOVEATE_INLINE void tma_prefetch(const void* map, int column, Coordinates at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map),
               "r"(column), "r"(at.row), "r"(at.head), "r"(at.batch));
}

// What lies outside the tensor is not written.
FOVEATE_INLINE void tma_store(const void* from, const void* map, int column, Coordinates at) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(
          map),
      "r"(shared_address(from)), "r"(column), "r"(at.row), "r"(at.head), "r"(at.batch)
      : "memory");
}

FOVEATE_INLINE void commit_tma_stores() { asm volatile("cp.async.bulk.commit_group;"); }

// Returns when this thread's stores no longer need their shared memory.
FOVEATE_INLINE void await_tma_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

FOVEATE_INLINE void bulk_add(float* to, const void* from, u32 bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
      "r"(shared_address(from)), "r"(bytes)
      : "memory");
}

// A warp calls `write` once its last copies are done with the shared memory, and one lane `send`.
template <class Write, class Send>
FOVEATE_INLINE void send_from_warp(Write write, Send send) {
  if (lane_index() == 0) await_tma_stores();
  __syncwarp();
  write();
  fence_async_proxy();
  __syncwarp();
  if (lane_index() != 0) return;
  send();
  commit_tma_stores();
}

FOVEATE_INLINE void load_matrices(u32 (&to)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

FOVEATE_INLINE void store_matrices(u32 address, const u32 (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

}  // namespace foveate
