// What a device must do for Foveate. Arguments have been checked, and no size is 0 but the keys'.
#pragma once

#include <span>
#include <vector>

#include "src/plan/tiling.h"
#include "src/plan/work.h"

namespace foveate {

class Backend {
 public:
  virtual ~Backend() = default;

  virtual void tabulate(const TabulateParams& params) = 0;

  // It waits for the device.
  virtual std::vector<TileWord> classify(const BoundFunction& mask, const Tiling& tiling) = 0;

  // Raises `fault` if the mask keeps any pair.
  virtual void flag_any_kept(const BoundFunction& mask, const Tiling& tiling, Alarm alarm,
                             Fault fault) = 0;
  virtual void flag_any_positive(const AnyPositiveParams& params) = 0;
  virtual void zero(void* memory, std::size_t bytes) = 0;

  // Plans the mask, and writes each of `lists` from that plan.
  virtual void write_lists(const BoundFunction& mask, const Tiling& tiling,
                           std::span<ListParams> lists) = 0;

  virtual void write_bits(const BoundFunction& mask, const MaskBits& bits) = 0;
  virtual void write_segments(const SegmentParams& params) = 0;

  // Throws if this back end cannot run the call, and readies its kernels.
  virtual void prepare(const Attention& call) = 0;
  // These two take the call that was prepared.
  virtual void attend(const Attention& call) = 0;
  virtual Explanation describe(const Attention& call) = 0;

  virtual void differentiate(const Attention& call, const Backward& backward) = 0;
  virtual Explanation describe(const Attention& call, const Backward& backward) = 0;
};

}  // namespace foveate
