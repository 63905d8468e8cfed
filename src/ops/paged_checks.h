#pragma once

#include "foveate/paged_attention.h"
#include "src/plan/backend.h"

namespace foveate {

// It checks them, for `count` requests, and returns the number of keys that the table can name.
int check_table(const TensorView& block_table, const TensorView& seq_lens, const TensorView& cache,
                i64 count);
Pages pages_of(const TensorView& block_table, const TensorView& cache);

// Dtypes, shapes and devices.
Requests check_paged(const Context& context, const PagedArguments& arguments);
void check_paged_output(const PagedArguments& arguments, const TensorView& out);

}  // namespace foveate
