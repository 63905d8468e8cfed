// A mask's partial tiles: from its bits where a costly one has them, and otherwise evaluated.
#pragma once

#include "kernels/params/mask_bits.h"
#include "src/cpu/tile_function.h"

namespace foveate::cpu {

void write_bits(const VectorKernels& kernels, const BoundFunction& mask, const MaskBits& bits,
                int threads);

class TileMask {
 public:
  // With `packed`, a tile's rows may be of several heads.
  TileMask(const VectorKernels& kernels, const BoundFunction& mask, const MaskBits& bits,
           bool packed);

  // As TileFunction's.
  void move_to(const TileRows& rows);
  void evaluate(int first_key, int keys, int* kept);

 private:
  TileFunction function_;
  MaskBits bits_;
  const TileRows* rows_ = nullptr;
  // Each lane's bit, in halves: the narrowest vectors can compare those.
  u32 low_[kTileQueries] = {}, high_[kTileQueries] = {};
};

}  // namespace foveate::cpu
