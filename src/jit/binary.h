#pragma once

#include <string>

namespace foveate::jit {

struct Binary {
  std::string cubin;
  std::string log;  // With ptxas's report.
};

struct Resources {
  int registers = 0, spilled_bytes = 0;
  bool serialized_matmuls = false;
};
Resources resources_of(const Binary& binary, const std::string& kernel);

}  // namespace foveate::jit
