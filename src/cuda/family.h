// A family of kernels, such as Hopper's: what it supports and, for each operation, its shapes, its
// rules and how it is given its tensors. Each has a folder, and a line in family.cpp.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "src/cuda/problems.h"

namespace foveate::cuda {

// For a shape that takes it as tiles.
struct ReadyBias {
  TensorView tensor;
  bool along_columns = false;  // Whether its last axis runs along the tile's columns.
};

class ForwardKernels {
 public:
  virtual const char* header() const = 0;
  // All that fit on the chip.
  virtual std::vector<ForwardShape> candidates(const ForwardProblem& problem) const = 0;
  // The best, and then smaller ones in case the user's functions spill.
  virtual std::vector<ForwardShape> by_rule(const ForwardProblem& problem, bool few_rows) const = 0;
  // Whether the tuner should try it only after all others have failed.
  virtual bool is_last_resort(const ForwardShape& shape, bool few_rows) const = 0;

  struct Tensors {
    const TensorView &query, &key, &value, &out;
    const ReadyBias& bias;
  };
  // Adds whatever it needs beside the rows' addresses. `params` has its walk's schedule.
  virtual void add_tensors(ForwardParams& /*params*/, const ForwardShape& /*shape*/,
                           const Tensors& /*tensors*/) const {}
  virtual void add_tangents(DualParams& /*params*/, const ForwardShape& /*shape*/,
                            const Tensors& /*tangents*/) const {}

 protected:
  ~ForwardKernels() = default;
};

class BackwardKernels {
 public:
  virtual const char* header() const = 0;
  virtual bool trades_registers() const = 0;
  // Of a tile, tallest first.
  virtual std::span<const int> heights() const = 0;
  // All that fit on the chip: widest first, and then with most stages first.
  virtual std::vector<BackwardShape> candidates(const BackwardProblem& problem, Pass pass,
                                                int height) const = 0;
  // As in the forward pass. None, if the rules would rather take a route without this launch.
  virtual std::vector<BackwardShape> by_rule(const BackwardProblem& problem, Pass pass) const = 0;

  struct Tensors {
    std::span<const TensorView, 2> rows, columns;
    const TensorView &d_products, &d_value;
    const ReadyBias& bias;
  };
  virtual void add_tensors(BackwardParams& /*params*/, const BackwardShape& /*shape*/,
                           const Tensors& /*tensors*/) const {}

 protected:
  ~BackwardKernels() = default;
};

class GatherKernels {
 public:
  virtual const char* header() const = 0;
  // If not, the call goes to the next family.
  virtual bool takes(const Gather& /*call*/, GatherJob /*job*/) const { return true; }
  // Adds the warps and stages. Shared memory leaves room for one layout alone.
  virtual GatherShape laid_out(GatherShape shape, const Target& target, DType dtype,
                               int heads) const = 0;
  // For the queries or the output's gradient, if it needs more than the rows' addresses.
  virtual TensorMap map_of(const TensorView& /*heads*/, const GatherSchedule& /*schedule*/) const {
    return {};
  }

 protected:
  ~GatherKernels() = default;
};

class IndexerKernels {
 public:
  virtual const char* header() const = 0;
  virtual std::string element(DType dtype) const = 0;
  // The tallest that suits a stream of `lists`. With fewer warpgroups it fits too.
  virtual IndexerShape laid_out(IndexerShape shape, DType dtype, i64 lists, int size) const = 0;
  virtual void add_tensors(IndexerParams& /*params*/, const IndexerShape& /*shape*/,
                           const TensorView& /*queries*/, const TensorView& /*keys*/) const {}

 protected:
  ~IndexerKernels() = default;
};

// What a call asks of a family. The indexer gives only its dtype.
struct Demands {
  DType dtype;
  int page_size = 0;
  bool has_odd_bytes = false;  // In a row of its keys or values.
  int tangent_columns = 0;     // In forward mode, the larger of the two head sizes.
  const Gather* gather = nullptr;
  GatherJob job{};
};

struct Family {
  const char* name;         // As `explain` reports it.
  const char* tuning_mark;  // In the keys of its tuning results.
  bool (*supports)(const Target& target, const Demands& demands);
  bool (*can_read)(const TensorView& tensor);  // If not, it gets a copy.
  // Whether a block takes task after task. If not, the hardware deals out a block for each.
  bool persistent;
  const ForwardKernels& forward;
  const BackwardKernels& backward;
  const GatherKernels& gather;
  const IndexerKernels& indexer;
  bool has_eight_bits = false;  // In its forward kernel.

  // Or 0, for one block to each worker.
  int tiles_per_block(int wished) const { return wished == 0 && !persistent ? 1 : wished; }
};

// The first that supports the call.
const Family& family_for(const Target& target, const Demands& demands);

}  // namespace foveate::cuda
