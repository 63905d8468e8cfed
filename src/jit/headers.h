// The device headers, which the build embeds.
#pragma once

#include <span>

namespace foveate::jit {

struct Headers {
  std::span<const char* const> names, texts;
  const char* digest;
};
Headers embedded_headers();

}  // namespace foveate::jit
