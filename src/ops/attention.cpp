#include "foveate/attention.h"

#include "src/codegen/functor.h"
#include "src/ops/backends.h"
#include "src/ops/bound_call.h"
#include "src/ops/checks.h"
#include "src/ops/tensor_checks.h"

namespace foveate {
namespace {

// For `explain`, which touches no memory.
TensorView dense_like(const TensorView& like, i64 columns) {
  return dense_view(nullptr, like.dtype, like.device,
                    {like.sizes[0], like.sizes[1], like.sizes[2], columns});
}

}  // namespace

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

void flex_attention_jvp(const Context& context, const AttentionArguments& arguments,
                        const AttentionResults& results, const AttentionTangents& tangents) {
  const MaskShape shape = check_attention(context, arguments);
  check_results(arguments, results);
  check_tangents(arguments, results, tangents);
  if (is_empty(arguments.query)) return;
  BoundCall call(context, arguments, results, shape);
  call.add_tangents(tangents);
  call.attend(*backend_for(context));
}

Explanation explain(const Context& context, const AttentionArguments& arguments,
                    const std::string& arch, bool backward, bool deterministic) {
  const MaskShape shape = check_attention(context, arguments);
  if (is_empty(arguments.query) || (backward && shape.keys == 0)) return {.backend = "none"};
  const auto dense = [](const TensorView& like) { return dense_like(like, like.sizes[3]); };
  const TensorView out = dense_like(arguments.query, arguments.value.sizes[3]);
  const AttentionGradients gradients{
      out,     nullptr, dense(arguments.query), dense(arguments.key), dense(arguments.value),
      nullptr, nullptr, deterministic};
  return BoundCall(context, arguments, {out}, shape)
      .explain(arch, backward ? &gradients : nullptr, count_trainable(arguments));
}

Explanation explain_jvp(const Context& context, const AttentionArguments& arguments,
                        const std::string& arch) {
  const MaskShape shape = check_attention(context, arguments);
  if (is_empty(arguments.query)) return {.backend = "none"};
  const TensorView out = dense_like(arguments.query, arguments.value.sizes[3]);
  BoundCall call(context, arguments, {out}, shape);
  call.add_tangents({arguments.query, arguments.key, arguments.value, {}, nullptr, out});
  return call.explain(arch);
}

}  // namespace foveate
