// The union of the sets of some neighbouring queries. A tile of their heads walks it, and so reads
// a key that several of them select only once.
#pragma once

#include "kernels/params/selected.h"

namespace foveate {

constexpr int kMostUnitedQueries = 32;

struct alignas(8) UnitedBlock {
  u32 block;
  u32 users;  // A bit for each of the tile's queries.
};

struct UnitedSets {
  UnitedBlock* entries;  // [batch][group of lists][tile][capacity], ascending.
  int* lengths;          // [batch][group of lists][tile]
  int tile_queries, tiles, capacity;
};

struct UniteParams {
  BlockSets sets;
  int blocks;  // All that the keys have.
  UnitedSets united;
};
constexpr int kUniteThreads = 256;

}  // namespace foveate
