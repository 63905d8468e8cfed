// What a device must do for Foveate. Arguments have been checked, and no size is 0 but the keys'.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kernels/params/append.h"
#include "kernels/params/merge.h"
#include "src/plan/decode.h"
#include "src/plan/tiling.h"
#include "src/plan/work.h"

namespace foveate {

// A call with its kernels chosen and ready. It refers to the call and to its back end.
class Prepared {
 public:
  virtual ~Prepared() = default;

  virtual void run() const = 0;
  virtual Explanation describe() const = 0;
};

// The same for short requests. A call that runs beside them goes between `start` and `finish`.
class PreparedDecode {
 public:
  virtual ~PreparedDecode() = default;

  virtual void start() = 0;
  virtual void finish() = 0;
  virtual Explanation describe() const = 0;
};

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
  virtual void merge(DType dtype, const MergeParams& params) = 0;
  virtual void append(DType dtype, bool quantizes, const AppendParams& params) = 0;

  // These throw if the back end cannot run the call. They touch no tensor.
  virtual std::unique_ptr<Prepared> prepare(const Attention& call) = 0;
  virtual std::unique_ptr<Prepared> prepare(const Attention& call, const Backward& backward) = 0;
  // Null if it is to run as any other call.
  virtual std::unique_ptr<PreparedDecode> prepare_decode(const Decode& /*call*/) { return nullptr; }
};

}  // namespace foveate
