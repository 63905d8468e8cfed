#pragma once

#include <optional>

#include "src/plan/backend.h"

namespace foveate {

// What a paged call adds.
struct Segments {
  Varlen varlen;
  PagedKeys paged_keys;
  bool batch_invariant;
  Function real_pairs;  // The mask's first term.
  std::function<void()> start_beside;
};

// Checked arguments with at least one row, bound to their functions. It refers to all it is given.
class BoundCall {
 public:
  BoundCall(const Context& context, const AttentionArguments& arguments,
            const AttentionResults& results, MaskShape shape, const Segments* segments = nullptr);
  BoundCall(const BoundCall&) = delete;
  BoundCall& operator=(const BoundCall&) = delete;

  // From here on, it stands for the forward pass together with its forward-mode derivative.
  void add_tangents(const AttentionTangents& tangents);

  void attend(Backend& backend) const;
  // What `attend` does first, where bounds cannot show that all indices are in range.
  void check_indices(Backend& backend) const;
  void write_mask_bits(Backend& backend) const;
  void differentiate(Backend& backend, const AttentionGradients& gradients,
                     i64 captured_count) const;
  Explanation describe(Backend& target) const;
  // The call's own back end counts the tiles that one for `arch` would use.
  Explanation explain(const std::string& arch, const AttentionGradients* gradients = nullptr,
                      i64 captured_count = 0) const;

 private:
  Role role_for_derivatives() const;
  Backward backward_of(const AttentionGradients& gradients, i64 captured_count) const;
  void choose_functions(const AttentionArguments& arguments, MaskShape shape);
  void tabulate(Backend& backend) const;

  const Context& context_;
  float scale_;
  const Function *mask_, *score_, *real_pairs_ = nullptr;
  std::optional<TabulateParams> table_;
  Function joined_, dropout_;
  std::unique_ptr<const Tangents> tangents_;
  Attention call_{};
};

}  // namespace foveate
