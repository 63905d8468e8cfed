// Either path's sums over the keys of a gather's doubtful rows.
#pragma once

#include "kernels/gather/task.cuh"
#include "kernels/tile/row_sums.cuh"

namespace foveate {

class GatherRowSums {
 public:
  FOVEATE_INLINE explicit GatherRowSums(float scale) : scale_(scale), sums_{scale_.factor} {}

  template <int kSlots>
  FOVEATE_INLINE void add(const auto& used, Accumulator<kSlots>& products,
                          Accumulator<kSlots>& d_weights) {
    products.for_each([&](float& value, int, int slot) {
      value = used.has(slot) ? value * scale_.sign : -infinity();
    });
    sums_.add(products, d_weights);
  }

  // The warp's rows are the task's heads from `first_head` on.
  FOVEATE_INLINE void store(const GatherParams& params, const GatherTask& task,
                            int first_head) const {
    sums_.finish([&](int row, RowSums sums) {
      const int head = first_head + row_in_warp(row);
      if (head >= task.heads) return;
      params.row_terms[task.row_number(params.schedule, head)] =
          scale_.terms(params.row_inputs, task.statistic_number(params.schedule, head),
                       task.first_head + head, sums);
    });
  }

 private:
  SplitScale scale_;
  ThreadRowSums sums_;
};

}  // namespace foveate
