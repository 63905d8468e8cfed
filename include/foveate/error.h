// What Foveate throws. In Python each becomes the built-in exception of the same name.
#pragma once

#include <stdexcept>

namespace foveate {

struct TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

struct ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

struct IndexError : std::out_of_range {
  using std::out_of_range::out_of_range;
};

struct NotImplementedError : std::logic_error {
  using std::logic_error::logic_error;
};

}  // namespace foveate
