#include "src/jit/disk_cache.h"

#include <cstring>
#include <fstream>
#include <random>
#include <string_view>

#include "src/common/hash.h"
#include "src/common/text.h"

namespace foveate::jit {
namespace {

// An entry is this, the key, the log and the cubin. With the whole key, no collision can mislead.
struct Header {
  std::uint64_t checksum, key_bytes, log_bytes;
};

std::filesystem::path path_of(const std::filesystem::path& folder, const std::string& key) {
  return folder / concat(std::hex, hash_bytes(key), ".kernel");
}

}  // namespace

std::optional<Binary> read_entry(const std::filesystem::path& folder, const std::string& key) {
  const std::string bytes = concat(std::ifstream(path_of(folder, key), std::ios::binary).rdbuf());
  Header header{};
  if (bytes.size() < sizeof header) return std::nullopt;
  std::memcpy(&header, bytes.data(), sizeof header);
  const std::string_view checked = std::string_view(bytes).substr(sizeof header.checksum);
  const std::string_view body = std::string_view(bytes).substr(sizeof header);
  if (header.checksum != hash_bytes(checked) || body.substr(0, header.key_bytes) != key) {
    return std::nullopt;
  }
  return Binary{std::string(body.substr(header.key_bytes + header.log_bytes)),
                std::string(body.substr(header.key_bytes, header.log_bytes))};
}

void write_entry(const std::filesystem::path& folder, const std::string& key,
                 const Binary& binary) {
  const Header header{0, key.size(), binary.log.size()};
  std::string bytes;
  append_bytes(bytes, &header);
  bytes += key + binary.log + binary.cubin;
  const std::uint64_t checksum = hash_bytes(std::string_view(bytes).substr(sizeof checksum));
  std::memcpy(bytes.data(), &checksum, sizeof checksum);

  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  const std::filesystem::path path = path_of(folder, key);
  const std::filesystem::path draft = concat(path.native(), ".", std::random_device{}(), ".tmp");
  std::ofstream file(draft, std::ios::binary);
  file << bytes;
  file.close();
  if (file) std::filesystem::rename(draft, path, ignored);
  std::filesystem::remove(draft, ignored);
}

}  // namespace foveate::jit
