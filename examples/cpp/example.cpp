// Forward, backward and sparse MLA on the CPU, with no Python. It checks each result.
#include <foveate/attention.h>
#include <foveate/expression.h>
#include <foveate/sparse_mla.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <exception>
#include <memory_resource>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

namespace {

using foveate::DType;
using foveate::Expr;
using Sizes = std::initializer_list<std::int64_t>;

constexpr std::int64_t kHeads = 4, kLength = 300, kWidth = 64;

// Foveate only borrows memory, so any container will do.
template <class T, DType kDType>
struct Array {
  explicit Array(Sizes sizes)
      : values(std::reduce(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies())),
        view(foveate::dense_view(values.data(), kDType, foveate::kCpu, sizes)) {}

  std::vector<T> values;
  foveate::TensorView view;
};
using Floats = Array<float, DType::kFloat32>;
using Integers = Array<int, DType::kInt32>;

Floats random_floats(Sizes sizes, unsigned seed) {
  Floats array(sizes);
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  std::ranges::generate(array.values, [&] { return normal(generator); });
  return array;
}

double dot(const Floats& a, const Floats& b) {
  return std::inner_product(a.values.begin(), a.values.end(), b.values.begin(), 0.0);
}

void compare(const char* what, double found, double expected) {
  std::printf("%s: %.3f, against %.3f\n", what, found, expected);
  if (!(std::abs(found - expected) <= 1e-2 * std::abs(expected))) throw std::runtime_error(what);
}

// Packed documents, with a slope for each head that is learned.
void train(const foveate::Context& context) {
  const Sizes sizes = {1, kHeads, kLength, kWidth};
  const Floats q = random_floats(sizes, 1), k = random_floats(sizes, 2),
               v = random_floats(sizes, 3);
  Floats slopes({kHeads});
  Integers documents({kLength});
  for (int at = 0; at < kLength; ++at) documents.values[at] = at / 70;

  const Expr document(documents.view), slope(slopes.view);
  foveate::AttentionArguments arguments;
  arguments.query = q.view;
  arguments.key = k.view;
  arguments.value = v.view;
  arguments.mask_mod = foveate::record_mask([&](auto /*b*/, auto /*h*/, auto query, auto key) {
    return document[query] == document[key] && query >= key;
  });
  arguments.score_mod =
      foveate::record_score([&](auto score, auto /*b*/, auto h, auto query,
                                auto key) { return score + slope[h] * (key - query); },
                            {slopes.view});

  Floats out(sizes), lse({1, kHeads, kLength});
  const foveate::AttentionResults results{out.view, lse.values.data()};
  foveate::flex_attention(context, arguments, results);

  const Floats d_out = random_floats(sizes, 4);
  Floats d_q(sizes), d_k(sizes), d_v(sizes), d_slopes({kHeads});
  foveate::flex_attention_backward(context, arguments, results,
                                   {.out = d_out.view,
                                    .query = d_q.view,
                                    .key = d_k.view,
                                    .value = d_v.view,
                                    .captured = d_slopes.values.data()});

  const auto loss_at = [&](float first_slope) {
    slopes.values[0] = first_slope;  // Each call reads the tensors anew.
    foveate::flex_attention(context, arguments, results);
    return dot(out, d_out);
  };
  compare("A slope's gradient and its finite difference", d_slopes.values[0],
          (loss_at(1e-3F) - loss_at(-1e-3F)) / 2e-3);
}

// Each query names the last 32 keys, which is also what a window keeps.
void attend_sparsely(const foveate::Context& context) {
  constexpr std::int64_t kLatent = 512, kTop = 32;
  const Floats q = random_floats({1, kLength, kHeads, kLatent}, 5);
  const Floats kv = random_floats({1, kLength, 1, kLatent}, 6);
  Integers indices({1, kLength, kTop});
  for (int at = 0; at < kLength * kTop; ++at) {
    indices.values[at] = static_cast<int>(at / kTop - at % kTop);  // A negative one is skipped.
  }
  Floats sparse({1, kLength, kHeads, kLatent}), lse({1, kLength, kHeads});
  foveate::sparse_mla(context, {q.view, kv.view, indices.view},
                      {sparse.values.data(), lse.values.data()});

  const auto heads_first = [](foveate::TensorView view) {
    std::swap(view.sizes[1], view.sizes[2]);
    std::swap(view.strides[1], view.strides[2]);
    return view;
  };
  foveate::AttentionArguments window;
  window.query = heads_first(q.view);
  window.key = window.value = heads_first(kv.view);
  window.enable_gqa = true;
  window.mask_mod = foveate::record_mask([](auto /*b*/, auto /*h*/, auto query, auto key) {
    return key <= query && key > query - kTop;
  });
  const Floats masked({1, kLength, kHeads, kLatent});
  foveate::flex_attention(context, window, {heads_first(masked.view)});
  compare("Sparse MLA and the window, on a random direction", dot(sparse, q), dot(masked, q));
}

}  // namespace

int main() try {
  std::pmr::monotonic_buffer_resource scratch;
  const foveate::Context context{
      .threads = 2, .allocate = [&](std::size_t bytes) { return scratch.allocate(bytes, 64); }};
  train(context);
  attend_sparsely(context);
} catch (const std::exception& error) {
  std::fprintf(stderr, "Failed: %s\n", error.what());
  return 1;
}
