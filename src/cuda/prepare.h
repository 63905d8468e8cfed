// From a problem to its launch: a value that holds the configuration, the kernels, the grids and
// the layout of scratch. Running, `explain` and the tuner all start from it. Making it touches no
// device memory.
//
// For its problem, each operation overloads `make_launch`, `alternatives_to` and `tuning_key`.
#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>

#include "src/cuda/problems.h"
#include "src/cuda/tuning_keys.h"
#include "src/tune/choice.h"

namespace foveate::cuda {

using MaskSampler = std::function<MaskSample()>;

// A pin holds the forward pass's configuration, the backward pass's, or both with ";" between them.
std::string_view pinned_for(const ForwardProblem& problem);
std::string_view pinned_for(const BackwardProblem& problem);
template <class Problem>
std::string_view pinned_for(const Problem& /*problem*/) {
  return {};
}

// A problem, and all else that its configuration depends on.
template <class Problem>
struct Request {
  using Launch = decltype(make_launch(std::declval<Problem>(), tune::Config{}));

  Problem problem;
  tune::Guidance guidance;
  std::string kept_share{};  // It ends the tuning key, and is sampled only if that is needed.

  Request(const Context& context, Problem given, const MaskSampler& sample_mask)
      : problem(std::move(given)),
        guidance(context.steering, problem.target.device, is_deterministic(problem)) {
    if (sample_mask && guidance.needs_key()) kept_share = sample_mask().kept_share;
  }

  bool operator==(const Request&) const = default;
  struct Hash {
    std::size_t operator()(const Request& request) const { return hash_of(request.problem); }
  };

  std::string key() const { return guidance.needs_key() ? tuning_key(problem) + kept_share : ""; }

  std::shared_ptr<const Launch> choose() const {
    auto launch = std::make_shared<Launch>();
    std::string why = tune::choose(guidance, pinned_for(problem), key(), [&](const auto& config) {
      *launch = make_launch(problem, config);
    });
    launch->why_config = std::move(why);
    return launch;
  }
};

// For a problem that was seen before, this is one lookup.
template <class Problem>
auto prepare(const Context& context, Problem problem, const MaskSampler& sample_mask = {}) {
  using Key = Request<Problem>;
  // Each length has a launch of its own. They are quickly made again from their modules.
  constexpr std::size_t kLaunchesKept = 2048;
  static std::mutex mutex;
  static auto& launches =
      *new std::unordered_map<Key, std::shared_ptr<const typename Key::Launch>, typename Key::Hash>;

  Key request(context, std::move(problem), sample_mask);
  if (request.guidance.tuner != nullptr) return request.choose();
  std::unique_lock lock(mutex);
  if (const auto found = launches.find(request); found != launches.end()) return found->second;
  lock.unlock();
  auto launch = request.choose();
  lock.lock();
  if (launches.size() >= kLaunchesKept) launches.clear();
  launches.emplace(std::move(request), launch);
  return launch;
}

// Gives the tuner its job, if it has one here.
template <class Problem>
void survey(const Context& context, Problem problem, const MaskSampler& sample_mask = {}) {
  const Request<Problem> request(context, std::move(problem), sample_mask);
  if (!pinned_for(request.problem).empty()) return;
  tune::add_job(
      request.guidance, request.key(), [&] { return request.choose()->config; },
      [&](const tune::Config& config) { return alternatives_to(config, request.problem); });
}

}  // namespace foveate::cuda
