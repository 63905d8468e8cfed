// FNV-1a of 64 bits. Unlike std::hash it is the same everywhere, so it may reach the disk.
#pragma once

#include <cstdint>
#include <string_view>

namespace foveate {

constexpr std::uint64_t kFnvBasis = 0xcbf29ce484222325, kFnvPrime = 0x100000001b3;

constexpr std::uint64_t hash_bytes(std::string_view bytes) {
  std::uint64_t hash = kFnvBasis;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * kFnvPrime;
  return hash;
}

// A number at a time, for tables in memory.
template <class... Numbers>
constexpr std::uint64_t hash_numbers(Numbers... numbers) {
  std::uint64_t hash = kFnvBasis;
  ((hash = (hash ^ static_cast<std::uint64_t>(numbers)) * kFnvPrime), ...);
  return hash;
}

}  // namespace foveate
