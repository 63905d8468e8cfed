// The kernels of DeepSeek's sparse attention, compiled and loaded.
#pragma once

#include <map>

#include "src/cuda/modules.h"
#include "src/plan/sparse_backend.h"

namespace foveate::cuda {

struct SparseModule {
  jit::Resources resources;
  jit::Kernel kernel, prepare, finish;  // Only a gather has the last two.
};

SparseModule gather_module(const Target& target, DType dtype, const GatherShape& shape,
                           const tune::Config& config = {});
SparseModule indexer_module(const Target& target, DType dtype, const IndexerShape& shape,
                            const tune::Config& config = {});
SparseModule select_module(const Target& target);
SparseModule short_select_module(const Target& target);
SparseModule quantize_module(const Target& target, DType dtype);

// Adds the warps and stages, if it is to run on the portable path.
GatherShape gather_shape(const Target& target, DType dtype, i64 heads, GatherShape shape);
// The narrowest that holds these. On Hopper, with one warpgroup for decoding or three for more
// queries.
IndexerShape indexer_shape(const Target& target, DType dtype, i64 queries, i64 heads, i64 size);

// Compiles one kernel of each kind, or `only` some, in the shapes of DeepSeek V3.2, and names them.
std::map<std::string, jit::Resources> compile_sparse_kernels(const std::string& arch,
                                                             const std::vector<std::string>& only);

}  // namespace foveate::cuda
