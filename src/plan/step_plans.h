// What the layers of one step of a server share: all that follows from the requests and the mask.
// The first layer to need a plan launches what writes it. So the calls must be on one stream, all
// in one graph or in none, and between them no request may change.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <unordered_map>
#include <utility>

namespace foveate {

class StepPlans {
 public:
  // Its memory must last as long as this does.
  explicit StepPlans(std::function<void*(std::size_t bytes)> allocate)
      : allocate_(std::move(allocate)) {}

  // `fill(memory)` launches what writes the plan, if it is not here already.
  template <class T, class Fill>
  T* plan(const std::string& key, std::size_t count, Fill fill) {
    if (const auto found = plans_.find(key); found != plans_.end()) {
      return static_cast<T*>(found->second);
    }
    auto* memory = static_cast<T*>(allocate_(count * sizeof(T)));
    fill(memory);
    plans_[key] = memory;
    return memory;
  }

 private:
  std::function<void*(std::size_t bytes)> allocate_;
  std::unordered_map<std::string, void*> plans_;
};

// The step's plan under `key()`. Without a step, it is written anew into the call's `own` memory.
template <class T, class Key, class Fill>
T* shared_or_own(StepPlans* step, T* own, Key key, std::size_t count, Fill fill) {
  if (step != nullptr) return step->plan<T>(key(), count, fill);
  fill(own);
  return own;
}

}  // namespace foveate
