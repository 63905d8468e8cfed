// The kernels that run no user's function, such as DeepSeek's, compiled and loaded.
#pragma once

#include <map>

#include "src/cuda/modules.h"

namespace foveate::cuda {

struct SparseModule {
  jit::Resources resources;
  jit::Kernel kernel, prepare, finish;  // Only a gather has the last two.
  std::shared_ptr<const std::string> source;
};

SparseModule gather_module(const Target& target, const Family& family, DType dtype,
                           const GatherShape& shape, const tune::Config& config = {});
SparseModule indexer_module(const Target& target, const Family& family, DType dtype,
                            const IndexerShape& shape, const tune::Config& config = {});
SparseModule select_module(const Target& target);
SparseModule short_select_module(const Target& target);
SparseModule sets_module(const Target& target);
SparseModule pool_module(const Target& target);
SparseModule unite_module(const Target& target);
SparseModule quantize_module(const Target& target, DType dtype);
SparseModule merge_module(const Target& target, DType dtype);
SparseModule append_module(const Target& target, DType dtype, bool quantizes);

// Compiles one kernel of each kind, or `only` some, in the shapes of DeepSeek V3.2, and names them.
std::map<std::string, jit::Resources> compile_sparse_kernels(const std::string& arch,
                                                             const std::vector<std::string>& only);

}  // namespace foveate::cuda
