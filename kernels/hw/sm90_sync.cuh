// Hopper's barriers, fences and register reallocation.
#pragma once

#include "kernels/hw/warp.cuh"

namespace foveate {

// True in one lane of a converged warp.
FOVEATE_INLINE bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

// Orders ordinary shared-memory writes before later reads by TMA and the tensor cores.
FOVEATE_INLINE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

FOVEATE_INLINE u32 rank_in_cluster() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Of all the cluster's threads that have not ended.
FOVEATE_INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

class Barrier {
 public:
  FOVEATE_INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  FOVEATE_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  // For a whole warp. A branch around `arrive` would cost more than it does.
  FOVEATE_INLINE void arrive_once() {
    asm volatile(
        "{.reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::
            "r"(address())
        : "memory");
  }
  // On its twin in the cluster's block of that rank.
  FOVEATE_INLINE void arrive_in(u32 rank) {
    asm volatile(
        "{.reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [twin];}" ::"r"(address()),
        "r"(rank)
        : "memory");
  }
  // Once this thread's `start_copy` calls are done.
  FOVEATE_INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }
  FOVEATE_INLINE void expect(u32 bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }
  FOVEATE_INLINE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  FOVEATE_INLINE void wait(u32 parity) {
#if __CUDA_ARCH__ >= 900
#define FOVEATE_WAIT "try_wait"
#else
#define FOVEATE_WAIT \
  "test_wait"  // Earlier chips have these barriers too, but cannot sleep on them.
#endif
    asm volatile("{.reg .pred p; AGAIN: mbarrier." FOVEATE_WAIT
                 ".parity.shared::cta.b64 p, [%0], %1;"
                 "@!p bra AGAIN;}" ::"r"(address()),
                 "r"(parity)
                 : "memory");
#undef FOVEATE_WAIT
  }
  // Whether `wait` would return at once. If so, it has the same effect.
  FOVEATE_INLINE bool test(u32 parity) {
    u32 done;
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, "
        "p;}"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done;
  }
  FOVEATE_INLINE u32 address() const { return shared_address(&state_); }

 private:
  u64 state_;
};

template <int kThreads>
FOVEATE_INLINE void named_barrier_wait(int name) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "n"(kThreads) : "memory");
}
// It also tells all whether any of them brought `vote`.
template <int kThreads>
FOVEATE_INLINE bool named_barrier_any(int name, bool vote) {
  u32 any;
  asm volatile(
      "{.reg .pred p, q; setp.ne.b32 p, %3, 0; bar.red.or.pred q, %1, %2, p; selp.b32 %0, 1, 0, q;}"
      : "=r"(any)
      : "r"(name), "n"(kThreads), "r"(u32{vote})
      : "memory");
  return any;
}
template <int kThreads>
FOVEATE_INLINE void named_barrier_arrive(int name) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "n"(kThreads) : "memory");
}

// For any warp but a block's first. It never sleeps, but ptxas sinks no work below it.
FOVEATE_INLINE void settle() {
  if (threadIdx.x == 0) __nanosleep(0);
  __syncwarp();
}

template <int kRegisters>
FOVEATE_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
FOVEATE_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace foveate
