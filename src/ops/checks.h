// The argument checks of programmable attention.
#pragma once

#include "foveate/attention.h"
#include "src/expr/bind.h"

namespace foveate {

MaskShape check_attention(const Context& context, const AttentionArguments& arguments);
void check_results(const AttentionArguments& arguments, const AttentionResults& results);
void check_gradients(const AttentionArguments& arguments, const AttentionResults& results,
                     const AttentionGradients& gradients);
void check_tangents(const AttentionArguments& arguments, const AttentionResults& results,
                    const AttentionTangents& tangents);
// The entries of all trainable tensors.
i64 count_trainable(const AttentionArguments& arguments);
void check_function(const Context& context, const Function& function, Role role);
void check_mask_shape(MaskShape shape, const BlockMask& blocks);

}  // namespace foveate
