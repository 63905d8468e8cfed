// Compiled kernels on disk, shared by any number of processes. It never fails: an entry that
// cannot be read or written is compiled again.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "src/jit/binary.h"

namespace foveate::jit {

std::optional<Binary> read_entry(const std::filesystem::path& folder, const std::string& key);
void write_entry(const std::filesystem::path& folder, const std::string& key, const Binary& binary);

}  // namespace foveate::jit
