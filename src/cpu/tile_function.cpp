#include "src/cpu/tile_function.h"

#include <algorithm>
#include <cstring>

namespace foveate::cpu {
namespace {

template <class Value>
void fill_input(const Routine& routine, Op leaf, int count, Value value) {
  int* to = routine.input<int>(leaf);
  for (int i = 0; to != nullptr && i < count; ++i) to[i] = value(i);
}

template <class Visit>
void with_lane_type(const Node& node, Visit visit) {
  with_stored_type(node.dtype,
                   [&]<class Stored>() { visit.template operator()<Lane<Held<Stored>>>(); });
}

}  // namespace

TileRows::TileRows(int batch_index, int first_head, int head_count, int first_query,
                   int query_count, int lanes)
    : batch(batch_index), count(head_count * query_count), width(round_up(count, lanes)) {
  for (int lane = 0, head = 0, query = 0; lane < width; ++lane) {
    heads[lane] = first_head + head;
    queries[lane] = first_query + query;
    if (lane + 1 < count && ++query == query_count) query = 0, ++head;
  }
}

TileFunction::TileFunction(const VectorKernels& kernels, const BoundFunction& function, bool packed)
    : program_(*function.program),
      stages_(packed ? program_.packed_stages : program_.stages),
      row_(kernels, function, stages_.row.nodes, stages_.row.outputs, kTileQueries),
      column_(kernels, function, stages_.column.nodes, stages_.column.outputs, kTileKeys),
      element_(kernels, function, stages_.element, program_.results, kStrip) {}

const Routine& TileFunction::run_rows(const TileRows& rows) const {
  fill_input(row_, Op::kBatch, rows.width, [&](int) { return rows.batch; });
  fill_input(row_, Op::kHead, rows.width, [&](int lane) { return rows.heads[lane]; });
  fill_input(row_, Op::kQuery, rows.width, [&](int lane) { return rows.queries[lane]; });
  row_.run(rows.width);
  return row_;
}

const Routine& TileFunction::run_columns(int batch, int head, int first_key, int keys) const {
  fill_input(column_, Op::kBatch, keys, [&](int) { return batch; });
  fill_input(column_, Op::kHead, keys, [&](int) { return head; });
  fill_input(column_, Op::kKey, keys, [&](int i) { return first_key + i; });
  column_.run(keys);
  return column_;
}

void TileFunction::move_to(const TileRows& rows) {
  rows_ = &rows;
  rows_are_spread_ = false;
}

void TileFunction::spread_rows() {
  run_rows(*rows_);
  const int width = rows_->width;
  for (const int index : stages_.row.outputs) {
    with_lane_type(program_.graph[index], [&]<class T>() {
      for (int at = 0; at + width <= kStrip; at += width) {
        std::copy_n(row_.values<T>(index), width, element_.values<T>(index) + at);
      }
    });
  }
  rows_are_spread_ = true;
}

void TileFunction::run_strip(int first, int lines, const float* scores) const {
  const int width = rows_->width, count = lines * width;
  for (const int index : stages_.column.outputs) {
    with_lane_type(program_.graph[index], [&]<class T>() {
      const T* from = column_.values<T>(index) + first;
      T* to = element_.values<T>(index);
      for (int line = 0; line < lines; ++line, to += width) std::fill_n(to, width, T{from[line]});
    });
  }
  if (auto* score = element_.input<float>(Op::kScore)) {
    std::copy_n(scores + first * width, count, score);
  }
  element_.run(count);
}

void TileFunction::evaluate(int first_key, int keys, const float* scores, void* results) {
  each_strip(first_key, keys, scores, [&](const Routine& strip, int start, int count) {
    std::memcpy(static_cast<u32*>(results) + start, strip.values(program_.result),
                count * sizeof(u32));
  });
}

}  // namespace foveate::cpu
