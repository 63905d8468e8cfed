#include "src/cpu/planner.h"

#include <algorithm>
#include <utility>

#include "src/codegen/functor.h"
#include "src/cpu/parallel.h"
#include "src/cpu/tile_function.h"
#include "src/cpu/tile_mask.h"
#include "src/expr/matches.h"
#include "src/plan/tiling.h"

namespace foveate::cpu {
namespace {

constexpr i64 kBoundsPerWord = 1 + kTilesPerWord;

struct Span {
  int first, count;
};

// Calls `visit` on pieces of at most `size` while it returns true.
template <class Visit>
bool each_piece(Span span, int size, Visit visit) {
  for (i64 done = 0; done < span.count; done += size) {
    const auto skipped = static_cast<int>(done);
    if (!visit(Span{span.first + skipped, std::min(size, span.count - skipped)})) return false;
  }
  return true;
}

// Neighbouring keys with one label.
struct Run {
  u64 label;
  int term;
  Span keys;
};

void raise_to(u32& field, u32 value) { field = std::max(field, value); }

// From the runs of each word's keys. Tables only as large as those need cost next to nothing.
std::vector<MatchTables::Entry> fill(MatchTables& tables, const std::vector<std::vector<Run>>& runs,
                                     const Tiling& tiling) {
  i64 most = 0;  // In one slice.
  for (i64 word = 0, count = 0; word < std::ssize(runs); ++word) {
    count = (word % tiling.words_per_row() == 0 ? 0 : count) + std::ssize(runs[word]);
    most = std::max(most, count);
  }
  tables.size = std::min<i64>(tables.size, most * 3 / 2 + 1);
  std::vector<MatchTables::Entry> entries(tables.count(tiling));
  tables.entries = entries.data();
  const auto claim = [](u32& field, u32 tag) {
    return field == 0 ? std::exchange(field, tag) : field;
  };
  for (i64 word = 0; word < std::ssize(runs); ++word) {
    for (const auto& [label, term, keys] : runs[word]) {
      for (const int key : {keys.first, keys.first + keys.count - 1}) {
        tables.enter(word / tiling.words_per_row(), term, label, key, claim, raise_to);
      }
    }
  }
  return entries;
}

// One thread's share of the planning.
class Classifier {
 public:
  Classifier(const VectorKernels& kernels, const BoundFunction& mask, const Tiling& tiling,
             const MatchTables& tables)
      : mask_(mask),
        graph_(mask.program->graph),
        tiling_(tiling),
        tables_(tables),
        matches_(tables.terms > 0 ? matches_of(*mask.program) : std::vector<Match>{}),
        lanes_(kernels.lanes),
        function_(kernels, mask, false),
        stages_(function_.stages()),
        ranges_(graph_.size()) {}

  // Writes one range for each output of the column stage: for the word, and then for each tile.
  void bound_word(i64 word, Range* bounds, std::vector<Run>& runs) {
    enter_slice(word / tiling_.words_per_row());
    const int index = static_cast<int>(word % tiling_.words_per_row());
    const std::vector<int>& outputs = stages_.column.outputs;
    Range* own = bounds;
    for (int bit = 0; bit < std::popcount(tiling_.tiles_in(index)); ++bit) {
      const Span keys = keys_of(index * kTilesPerWord + bit);
      each_piece(keys, kTileKeys, [&](Span piece) {
        const Routine& columns = function_.run_columns(batch_, head_, piece.first, piece.count);
        absorb(columns, stages_.column, piece, keys.first);
        each_run(columns, &Match::column, piece.count, [&](int term, u64 label, Span run) {
          if (run.first == 0 && !runs.empty() && runs.back().term == term &&
              runs.back().label == label) {
            runs.back().keys.count += run.count;
          } else {
            runs.push_back({label, term, {piece.first + run.first, run.count}});
          }
        });
        return true;
      });
      own += outputs.size();
      for (std::size_t i = 0; i < outputs.size(); ++i) {
        own[i] = ranges_[outputs[i]];
        bounds[i] = with_stored_type(graph_[outputs[i]].dtype, [&]<class Stored>() {
          using T = Held<Stored>;
          return bit == 0 ? own[i]
                          : to_range(hull(from_range<T>(bounds[i]), from_range<T>(own[i])));
        });
      }
    }
  }

  void classify_row(i64 row, const Range* column_bounds, TileWord* words) {
    const i64 slice = row / tiling_.query_tiles;
    enter_slice(slice);
    const int query_tile = static_cast<int>(row % tiling_.query_tiles);
    Reach reaches[kMostMatches] = {};
    each_piece_of_rows(query_tile, [&](Span piece) {
      const Routine& rows = function_.run_rows(rows_of(piece));
      absorb(rows, stages_.row, piece, tiling_.query_of(query_tile, 0));
      each_run(rows, &Match::row, piece.count, [&](int term, u64 label, Span) {
        reaches[term].include(tables_.find(slice, term, label), raise_to);
      });
      return true;
    });
    const auto bound_tiles = [&](const Range* bounds, int first_tile, int tiles) {
      const Interval<bool> range = bound_on(bounds);
      if (range.point()) return range;
      const u32 apart = terms_apart(reaches, tables_.terms, tiling_, first_tile, tiles);
      return apart == 0 ? range : bound_apart(apart);
    };
    const i64 outputs = std::ssize(stages_.column.outputs);
    for (int index = 0; index < tiling_.words_per_row(); ++index) {
      const Range* bounds =
          column_bounds + (slice * tiling_.words_per_row() + index) * kBoundsPerWord * outputs;
      const u32 all = tiling_.tiles_in(index);
      const int first = index * kTilesPerWord;
      if (const Interval<bool> range = bound_tiles(bounds, first, kTilesPerWord); range.point()) {
        if (range.low) words[index] = {all, all};
        continue;
      }
      for (int bit = 0; bit < std::popcount(all); ++bit) {
        Interval<bool> range = bound_tiles(bounds += outputs, first + bit, 1);
        if (!range.point()) range = evaluate(query_tile, keys_of(first + bit));
        words[index].kept |= u32{range.high} << bit;
        words[index].full |= u32{range.low} << bit;
      }
    }
  }

 private:
  void enter_slice(i64 slice) {
    batch_ = static_cast<int>(slice / tiling_.heads);
    head_ = static_cast<int>(slice % tiling_.heads);
  }
  Span keys_of(int tile) const { return {tile * tiling_.tile_keys, tiling_.keys_in(tile)}; }
  TileRows rows_of(Span queries) const {
    return {batch_, head_, 1, queries.first, queries.count, lanes_};
  }

  template <class Visit>
  void each_piece_of_rows(int query_tile, Visit visit) const {
    each_piece({0, tiling_.queries_in(query_tile)},
               tiling_.line == 0 ? kTileQueries : RowOrder::kStrip, [&](Span rows) {
                 return visit(Span{tiling_.query_of(query_tile, rows.first), rows.count});
               });
  }

  // Widens the ranges of a stage's outputs by the values that it has just computed.
  void absorb(const Routine& routine, const Stage& stage, Span piece, int first_of_tile) {
    for (const int index : stage.outputs) {
      with_stored_type(graph_[index].dtype, [&]<class Stored>() {
        using T = Held<Stored>;
        const auto* values = routine.values<Lane<T>>(index);
        auto range = piece.first == first_of_tile ? Interval<T>::of(values[0])
                                                  : from_range<T>(ranges_[index]);
        for (int i = 0; i < piece.count; ++i) range = hull(range, Interval<T>::of(values[i]));
        ranges_[index] = to_range(range);
      });
    }
  }

  // Calls `visit(term, label, run)` for each run of one label that a stage has just computed.
  template <class Visit>
  void each_run(const Routine& routine, int Match::* side, int count, Visit visit) const {
    for (int term = 0; term < tables_.terms; ++term) {
      const int index = matches_[term].*side;
      with_stored_type(graph_[index].dtype, [&]<class Stored>() {
        const auto* values = routine.values<Lane<Held<Stored>>>(index);
        for (int first = 0, end = 1; first < count; first = end++) {
          while (end < count && values[end] == values[first]) ++end;
          visit(term, label_of(values[first]), Span{first, end - first});
        }
      });
    }
  }

  // The mask's range on the current rows and on these columns.
  Interval<bool> bound_on(const Range* column_bounds) {
    for (const int index : stages_.column.outputs) ranges_[index] = *column_bounds++;
    for (const int index : stages_.element) ranges_[index] = bound(graph_[index]);
    return from_range<bool>(ranges_[mask_.program->result]);
  }

  // The last such range again, knowing that the labels of these terms never meet.
  Interval<bool> bound_apart(u32 apart) {
    int term = 0;
    for (const int index : stages_.element) {
      const Node& node = graph_[index];
      const bool is_match = term < tables_.terms && matches_[term].node == index;
      ranges_[index] = is_match && (apart >> term & 1) != 0
                           ? to_range(Interval<bool>::of(node.op == Op::kNotEqual))
                           : bound(node);
      term += int{is_match};
    }
    return from_range<bool>(ranges_[mask_.program->result]);
  }

  Range bound(const Node& node) const {
    if (node.bound != nullptr) return node.bound(node.operands.data(), ranges_.data());
    return with_stored_type(node.dtype, [&]<class Stored>() {
      if (node.op != Op::kLoad) {
        const Word word = node.op == Op::kConstant ? node.value : mask_.words[node.value];
        return to_range(Interval<Held<Stored>>::of(from_word<Held<Stored>>(word)));
      }
      Interval<i64> box[kMaxRank];
      std::ranges::transform(node.operands, box,
                             [&](int position) { return from_range<i64>(ranges_[position]); });
      const Word* tensor = &mask_.words[mask_.program->tensor_words[node.value]];
      return to_range(bound_box(reinterpret_cast<const Stored*>(tensor[0]), tensor + 1, box,
                                static_cast<int>(node.operands.size())));
    });
  }

  // Stops once it has seen both values.
  Interval<bool> evaluate(int query_tile, Span keys) {
    constexpr int kKeysPerLook = 16;
    int all = 1, any = 0;
    each_piece_of_rows(query_tile, [&](Span some_queries) {
      const TileRows rows = rows_of(some_queries);
      function_.move_to(rows);
      return each_piece(keys, kKeysPerLook, [&](Span some_keys) {
        int kept[kKeysPerLook * kTileQueries];
        function_.evaluate(some_keys.first, some_keys.count, nullptr, kept);
        const int count = some_keys.count * rows.width;
#pragma omp simd reduction(& : all) reduction(| : any)
        for (int i = 0; i < count; ++i) all &= kept[i], any |= kept[i];
        return all == any;
      });
    });
    return {all != 0, any != 0};
  }

  const BoundFunction& mask_;
  const Graph& graph_;
  const Tiling& tiling_;
  const MatchTables& tables_;
  std::vector<Match> matches_;
  int lanes_;
  TileFunction function_;
  const Stages& stages_;
  std::vector<Range> ranges_;
  int batch_ = 0, head_ = 0;
};

}  // namespace

std::vector<TileWord> classify(const VectorKernels& kernels, const BoundFunction& mask,
                               const Tiling& tiling, int threads) {
  const i64 column_words = tiling.slices() * tiling.words_per_row();
  const i64 per_word = kBoundsPerWord * std::ssize(mask.program->stages.column.outputs);
  std::vector<Range> column_bounds(column_words * per_word);
  MatchTables tables = match_tables(*mask.program, tiling, i64{1} << 20);
  std::vector<std::vector<Run>> runs(column_words);
  share_items(threads, column_words, [&] {
    return [&, classifier = Classifier(kernels, mask, tiling, tables)](i64 word) mutable {
      classifier.bound_word(word, column_bounds.data() + word * per_word, runs[word]);
    };
  });
  const std::vector<MatchTables::Entry> entries = fill(tables, runs, tiling);
  std::vector<TileWord> words(word_count(tiling));
  share_items(threads, tiling.rows(), [&] {
    return [&, classifier = Classifier(kernels, mask, tiling, tables)](i64 row) mutable {
      classifier.classify_row(row, column_bounds.data(),
                              words.data() + row * tiling.words_per_row());
    };
  });
  return words;
}

i64 count_steps(const OwnedPlan& plan, MaskShape shape) {
  const Tiling& tiling = plan.tiling;
  const i64 all = shape.batches * shape.heads * tiling.query_tiles * tiling.key_tiles;
  if (plan.words == nullptr) return all;
  return all - count_tiles({plan.words, plan.words + word_count(tiling)}, tiling, shape).empty;
}

OwnedPlan plan_for(const VectorKernels& kernels, const Attention& call, int threads) {
  OwnedPlan plan{{shared_tiling(call.mask, call.shape, {kTileQueries, 0}, kTileKeys)}};
  plan.bits = call.mask_bits;
  const bool shared = plan.tiling.slices() < call.shape.batches * call.shape.heads;
  if (!plan.bits.given() && shared && !is_short(*call.mask.program)) {
    const i64 bytes = bytes_for_mask_bits(plan.tiling);
    plan.bits_memory = std::make_unique_for_overwrite<u64[]>(ceil_div<i64>(bytes, sizeof(u64)));
    plan.bits = mask_bits_in(plan.bits_memory.get(), bytes, call.mask, call.shape);
    if (plan.bits.given()) write_bits(kernels, call.mask, plan.bits, threads);
  }
  if (call.masked() && !plan.bits.given()) {
    plan.memory = classify(kernels, call.mask, plan.tiling, threads);
  }
  plan.words = plan.bits.given() ? plan.bits.plan.words : plan.memory.data();
  return plan;
}

}  // namespace foveate::cpu
