// How one attention call is cut into tasks. It uses shapes alone: the host never sees the mask.
#pragma once

#include "foveate/attention.h"
#include "foveate/error.h"
#include "kernels/params/forward.h"
#include "src/expr/bind.h"

namespace foveate {

// A checked call with at least one row. Key and value have the query's batch size.
struct Attention {
  TensorView query, key, value;
  AttentionResults results;
  const TensorView* sinks;
  MaskShape shape;
  BoundFunction mask, score;
  bool masked;          // If not, every tile is full.
  i64 scattered_block;  // If the mask may pick its keys anew every so many queries; else 0.
  std::string config;

  i64 rows() const { return shape.batches * shape.heads * shape.queries; }
  int heads_per_key_head() const { return static_cast<int>(shape.heads / key.sizes[1]); }
  int head_size() const { return static_cast<int>(query.sizes[3]); }
  int value_size() const { return static_cast<int>(value.sizes[3]); }
};

ValueError unknown_config(const Attention& call, const std::vector<std::string>& known);

// How many heads that share their keys fit, with all their queries, in a tile of `rows`.
int packable_heads(const Attention& call, int rows);

// Tasks for `workers` blocks that share `cache_bytes` of cache.
Schedule schedule_tasks(const Attention& call, const ForwardShape& tile, int workers,
                        i64 cache_bytes);

}  // namespace foveate
