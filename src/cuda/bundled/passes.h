// Selected attention's two passes on Hopper's main loops. Making one compiles its kernels.
#pragma once

#include <optional>

#include "src/cuda/bundled/inversion.h"

namespace foveate::cuda::bundled {

// Neighbouring queries walk the union of their sets. Where they agree too little for that, each
// tile of keys goes through its choosers instead, and leaves parts to be joined.
class ForwardPass {
 public:
  ForwardPass(const Queue& queue, const Call& call);

  void run() const;
  Explanation describe() const;

 private:
  Results results() const;
  ForwardParams params_for(const ForwardShape& shape) const;
  void launch(const ForwardModule& module, u32 blocks, const ForwardParams& params,
              const Lists& lists) const;
  void walk_unions(const u32* needed) const;
  void go_through_choosers(const u32* needed) const;

  const Queue& queue_;
  const Call& call_;
  std::shared_ptr<const ForwardModule> unions_, inverted_;  // The second may be null.
  InversionParams inversion_{};
};

// Each tile of keys goes through its choosers. It makes the query's gradient on the way, unless
// that has a launch over the unions: for wide heads, and in deterministic mode.
class BackwardPass {
 public:
  BackwardPass(const Queue& queue, const Call& call);

  void run(const SelectedBackward& backward) const;
  Explanation describe() const;

 private:
  const BackwardModule& by_key() const { return *modules_->passes.front(); }
  BackwardParams begin(const SelectedBackward& backward) const;
  void add_maps(BackwardParams& params, const BackwardShape& shape, const TensorView& d_out) const;
  void launch(const BackwardModule& module, u32 blocks, const BackwardParams& params,
              const Lists& lists) const;
  void walk_unions(const BackwardModule& module, BackwardParams& params,
                   const TensorView& d_out) const;
  void go_through_choosers(BackwardParams& params, const SelectedBackward& backward) const;
  u32 bands_per_chunk() const {
    return inversion_.chunks.queries * call_.bundles.rows / kFewestBundleRows;
  }

  const Queue& queue_;
  const Call& call_;
  std::shared_ptr<const BackwardModules> modules_;
  InversionParams inversion_{};
};

}  // namespace foveate::cuda::bundled
