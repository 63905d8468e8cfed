// Either path's sums over the keys of a gather's doubtful rows.
#pragma once

#include "kernels/gather/task.cuh"
#include "kernels/tile/row_sums.cuh"

namespace foveate {

class GatherRowSums {
 public:
  FOVEATE_INLINE explicit GatherRowSums(float scale) : scale_(scale), sums_{scale_.factor} {}

  // `used` has each of a thread's columns that counts, for both rows or for each.
  template <int kSlots>
  FOVEATE_INLINE void add(const auto& used, Accumulator<kSlots>& products,
                          Accumulator<kSlots>& d_weights) {
    products.for_each([&](float& value, int row, int slot) {
      if constexpr (requires { used.has(row, slot); }) {
        value = used.has(row, slot) ? value * scale_.sign : -infinity();
      } else {
        value = used.has(slot) ? value * scale_.sign : -infinity();
      }
    });
    sums_.add(products, d_weights);
  }

  // The warp's rows are the task's heads from `first_head` on.
  FOVEATE_INLINE void store(const GatherParams& params, const GatherTask& task,
                            int first_head) const {
    store(params, [&](int row) { return TaskRow(task, first_head + row_in_warp(row)); });
  }

  FOVEATE_INLINE void store(const GatherParams& params, auto place_of) const {
    sums_.finish([&](int row, RowSums sums) {
      const TaskRow place = place_of(row);
      if (!place.real) return;
      params.row_terms[place.number(params.schedule)] =
          scale_.terms(params.row_inputs, place.statistic(params.schedule), place.head, sums);
    });
  }

 private:
  SplitScale scale_;
  ThreadRowSums sums_;
};

}  // namespace foveate
