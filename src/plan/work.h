// How one attention call is cut into tasks. It uses shapes alone: the host never sees the mask.
#pragma once

#include "foveate/attention.h"
#include "foveate/error.h"
#include "kernels/params/backward.h"
#include "kernels/params/forward.h"
#include "kernels/params/mask_bits.h"
#include "src/expr/bind.h"
#include "src/plan/problem.h"
#include "src/plan/step_plans.h"

namespace foveate {

inline StridedRows rows_of(const TensorView& tensor) {
  return {tensor.data,
          {tensor.strides[0], tensor.strides[1], tensor.strides[2]},
          static_cast<int>(tensor.sizes[3])};
}

// What a few thousand pairs suggest of a mask. It steers the rules and the tuner, never a result.
struct MaskSample {
  std::string kept_share;     // "1", "1/2" ... "1/64", or "unknown".
  std::optional<i64> band{};  // The span of `q - kv` among the kept pairs.
};

struct PagedKeys {
  Pages pages;
  // If the mask may hide some, they are checked where it is evaluated, and not with the requests.
  bool may_be_hidden;
  Alarm alarm;
  ValueScale value_scale{};   // The keys' is part of the score function.
  StepPlans* step = nullptr;  // If other layers may share the call's plans.
};

// What forward mode adds to a call. Its score is then plain, or comes with derivatives.
struct Tangents {
  TensorView query, key, value, out;
  float* lse;
  Sinks sinks;
  const float* captured;
  float slope_factor;  // What the score function leaves out of its derivative by the product.
};

// A checked call with at least one row. Key and value have the query's batch size.
struct Attention {
  TensorView query, key, value;
  AttentionResults results;
  Sinks sinks;
  MaskShape shape;
  BoundFunction mask, score;
  Grain grain;
  std::string config;
  std::optional<BoundFunction> dropout{};
  float kept_scale = 1;
  std::function<MaskSample()> sample_mask{};  // It takes microseconds.
  MaskBits mask_bits{};
  std::optional<Varlen> varlen{};  // With this, `shape` counts segments, and the tensors requests.
  PagedKeys paged_keys{};          // With this, key and value are [pages, heads, page size, size].
  bool batch_invariant = false;    // Nothing that changes a sum's order may follow from the batch.
  bool worth_tuning = true;
  // What the score's pair read can reach, with four axes, if that is worth loading as tiles.
  std::optional<TensorView> bias{};
  Ends ends{};
  // It launches other work just before the loop, which need not wait for that to end.
  std::function<void()> start_beside{};
  const Tangents* tangents = nullptr;
  Precision precision = Precision::kInputs;

  AttentionProblem problem() const;
  bool is_varlen() const { return varlen.has_value(); }
  bool paged() const { return paged_keys.pages.size > 0; }
  bool has_e4m3_keys() const { return key.dtype == DType::kFloat8E4M3; }
  int page_size() const { return static_cast<int>(paged_keys.pages.size); }
  bool masked() const { return !mask.always_true; }
  i64 rows() const { return shape.batches * shape.heads * shape.queries; }
  bool pools() const { return results.block_maxima != nullptr; }
  BlockMaxima block_maxima() const;
  i64 count_blocks() const;
  int heads_per_key_head() const { return static_cast<int>(shape.heads / key.sizes[1]); }
  int head_size() const { return static_cast<int>(query.sizes[3]); }
  int value_size() const { return static_cast<int>(value.sizes[3]); }
};

// What the backward pass needs beside the forward call.
struct Backward {
  // The functions, for tiles whose rows are queries or, transposed, keys.
  struct Side {
    MaskShape shape;
    BoundFunction mask, score;
    std::optional<BoundFunction> dropout;
  };
  Side by_query, by_key;
  bool plain_score;  // If not, the sides' scores come with derivatives.
  TensorView d_out, d_query, d_key, d_value;
  RowInputs rows;
  float* d_captured;
  i64 captured_count;
  bool deterministic;
  PartialKeys partial_keys;

  GradientProblem problem(const Attention& call) const;
  const Side& side(bool of_keys) const { return of_keys ? by_key : by_query; }
  // What the score function leaves to the softmax.
  float score_factor() const { return plain_score ? by_query.score.factor : 1; }
};

ValueError unknown_config(const std::string& config, const std::vector<std::string>& known);

// The fewest splits of each task that come close to the shortest time, counted in steps.
int choose_splits(i64 tasks, i64 key_tiles, int workers);

// Whether the launch is long, and all rows seem to meet most of the keys.
bool is_long_and_even(const AttentionProblem& problem);

// How many heads that share their keys fit, with all their queries, in a tile of `rows`.
int packable_heads(const AttentionProblem& problem, int rows);

// In place of the rules, where not 0.
struct ScheduleWishes {
  int splits, key_heads_per_group;
};

// Tasks for `workers` blocks that share `cache_bytes` of cache.
Schedule schedule_tasks(const AttentionProblem& problem, const ForwardShape& tile, int workers,
                        i64 cache_bytes, ScheduleWishes wishes);

// The same for a launch of the backward pass, where the device may split heavy tiles.
struct PassSchedule {
  Schedule schedule;
  const char* why_unsplit;  // Null if it has parts.
};
PassSchedule schedule_pass(const GradientProblem& problem, const BackwardShape& tile, int workers,
                           i64 cache_bytes, ScheduleWishes wishes);

// How many streams of keys a round of a storing pass takes, so that their scores' gradients need no
// more memory than the call's query, key, value and output. With 0, not even one fits.
i64 streams_per_round(const GradientProblem& problem, const BackwardShape& tile);
StoredScores stored_scores_of(const GradientProblem& problem, const BackwardShape& tile);

// For the launch that makes the query's gradient of the first round.
Schedule schedule_from_scores(const GradientProblem& problem, const BackwardShape& tile,
                              int workers, i64 cache_bytes);

// The same for a later round. The last may have fewer streams.
Schedule in_round(Schedule first, i64 round);

// For the launch that sums a bias's gradient. A task is one tile, for its share of the batches and
// heads that read the same entries.
Schedule schedule_bias(const GradientProblem& problem, const BackwardShape& tile, int workers);

inline i64 count_streams(const Schedule& schedule) {
  return i64{schedule.batches} * (schedule.heads / schedule.packed_heads / schedule.member_heads) -
         schedule.round.before - schedule.round.after;
}

inline i64 count_rounds(const Schedule& first) {
  return 1 + ceil_div<i64>(first.round.after, count_streams(first));
}

inline i64 count_parts(const Schedule& schedule) {
  return count_streams(schedule) * schedule.parts + (schedule.tasks - schedule.whole_tasks);
}

// How many workers each stream of the last group has to itself.
int workers_per_stream(const Schedule& schedule, int workers);

}  // namespace foveate
