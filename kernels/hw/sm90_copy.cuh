// TMA on four-axis tensors, and matrix moves from registers to shared memory.
#pragma once

#include "kernels/hw/sm80_mma.cuh"
#include "kernels/hw/sm90_sync.cuh"
#include "kernels/params/rows.h"

namespace foveate {

// What lies outside the tensor arrives as zeros.
FOVEATE_INLINE void tma_load(void* to, const void* map, int column, Coordinates at, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(shared_address(to)),
      "l"(map), "r"(done.address()), "r"(column), "r"(at.row), "r"(at.head), "r"(at.batch)
      : "memory");
}

// To the same place in each block of the cluster, where it counts on that block's barrier.
template <int kCluster>
FOVEATE_INLINE void tma_multicast(void* to, const void* map, int column, Coordinates at,
                                  Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(shared_address(to)),
      "l"(map), "r"(done.address()), "r"(column), "r"(at.row), "r"(at.head), "r"(at.batch),
      "h"(u16{(1 << kCluster) - 1})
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

// The same, for data that L2 should give up first.
FOVEATE_INLINE void bulk_load_once(void* to, const void* from, u32 bytes, Barrier& done) {
  asm volatile(
      "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], policy;}" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(done.address())
      : "memory");
}

FOVEATE_INLINE void tma_prefetch(const void* map, int column, Coordinates at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map),
               "r"(column), "r"(at.row), "r"(at.head), "r"(at.batch));
}

FOVEATE_INLINE void prefetch_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

// Of a map in global memory that this thread has written and will use.
FOVEATE_INLINE void set_rows_of_map(void* map, int rows) {
  asm volatile(
      "tensormap.replace.tile.global_dim.global.b1024.b32 [%0], 1, %1;"
      "fence.proxy.tensormap::generic.release.gpu;"
      "fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map),
      "r"(rows)
      : "memory");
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

FOVEATE_INLINE void store_matrices(u32 address, const u32 (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

FOVEATE_INLINE void store_matrices_transposed(u32 address, const u32 (&from)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
      : "memory");
}

}  // namespace foveate
