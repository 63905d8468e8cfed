// Runs a mask or score function over tiles, with its hoisted stages run once per row or column.
#pragma once

#include "src/cpu/routine.h"

namespace foveate::cpu {

// The queries in a tile's lanes. Lanes past the last real one repeat it.
struct TileRows {
  int batch = 0, count = 0, width = 0;
  int heads[kTileQueries] = {}, queries[kTileQueries] = {};

  TileRows() = default;
  TileRows(int batch_index, int first_head, int head_count, int first_query, int query_count,
           int lanes);
};

class TileFunction {
 public:
  // With `packed`, a tile's rows may be of several heads.
  TileFunction(const VectorKernels& kernels, const BoundFunction& function, bool packed);

  const Stages& stages() const { return stages_; }

  // These run one hoisted stage alone.
  const Routine& run_rows(const TileRows& rows) const;
  const Routine& run_columns(int batch, int head, int first_key, int keys) const;

  // `rows` must outlive the calls to `evaluate`.
  void move_to(const TileRows& rows);
  // Writes [keys][width] lanes, of int for a mask and float for a score. They may replace `scores`.
  void evaluate(int first_key, int keys, const float* scores, void* results);

  // Calls `visit(routine, first lane, lanes)` for each strip, when the routine holds its results.
  template <class Visit>
  void each_strip(int first_key, int keys, const float* scores, Visit visit) {
    if (!rows_are_spread_) spread_rows();
    run_columns(rows_->batch, rows_->heads[0], first_key, keys);
    const int width = rows_->width, keys_per_strip = kStrip / width;
    for (int first = 0; first < keys; first += keys_per_strip) {
      const int lines = lesser(keys_per_strip, keys - first);
      run_strip(first, lines, scores);
      visit(element_, first * width, lines * width);
    }
  }

 private:
  static constexpr int kStrip = 1024;

  void spread_rows();
  void run_strip(int first, int lines, const float* scores) const;

  const Program& program_;
  const Stages& stages_;
  Routine row_, column_, element_;
  const TileRows* rows_ = nullptr;
  bool rows_are_spread_ = false;  // Only when needed: most tiles of most masks are never evaluated.
};

}  // namespace foveate::cpu
