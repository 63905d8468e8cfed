#include "foveate/attention.h"

#include "src/codegen/functor.h"
#include "src/ops/backends.h"
#include "src/ops/bound_call.h"
#include "src/ops/checks.h"
#include "src/ops/tensor_checks.h"

namespace foveate {

void check_arguments(const Context& context, const AttentionArguments& arguments) {
  check_attention(context, arguments);
}

void write_mask_bits(const Context& context, const AttentionArguments& arguments) {
  const MaskShape shape = check_attention(context, arguments);
  if (is_empty(arguments.query)) return;
  BoundCall(context, arguments, {}, shape).write_mask_bits(*backend_for(context));
}

bool is_costly(const Function& mask) {
  return !is_short(analyse(mask, Role::kMask)->programs[1][0]);
}

void flex_attention(const Context& context, const AttentionArguments& arguments,
                    const AttentionResults& results) {
  const MaskShape shape = check_attention(context, arguments);
  check_results(arguments, results);
  if (is_empty(arguments.query)) return;
  BoundCall(context, arguments, results, shape).attend(*backend_for(context));
}

void flex_attention_backward(const Context& context, const AttentionArguments& arguments,
                             const AttentionResults& results, const AttentionGradients& gradients) {
  const MaskShape shape = check_attention(context, arguments);
  check_results(arguments, results);
  check_gradients(arguments, results, gradients);
  BoundCall(context, arguments, results, shape)
      .differentiate(*backend_for(context), gradients, count_trainable(arguments));
}

Explanation explain(const Context& context, const AttentionArguments& arguments,
                    const std::string& arch, bool backward, bool deterministic) {
  const MaskShape shape = check_attention(context, arguments);
  if (is_empty(arguments.query) || (backward && shape.keys == 0)) return {.backend = "none"};
  const TensorView out =
      dense_view(nullptr, arguments.query.dtype, context.device,
                 {shape.batches, shape.heads, shape.queries, arguments.value.sizes[3]});
  const auto backend = backend_for(context);
  const auto compiler = arch.empty() ? nullptr : backend_for(context, arch);
  const auto dense = [&](const TensorView& like) {
    return dense_view(nullptr, like.dtype, like.device,
                      {like.sizes[0], like.sizes[1], like.sizes[2], like.sizes[3]});
  };
  const AttentionGradients gradients{
      out,     nullptr, dense(arguments.query), dense(arguments.key), dense(arguments.value),
      nullptr, nullptr, deterministic};
  return BoundCall(context, arguments, {out}, shape)
      .explain(*backend, compiler ? *compiler : *backend, backward ? &gradients : nullptr,
               count_trainable(arguments));
}

}  // namespace foveate
