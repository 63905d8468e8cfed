// Block masks in PyTorch's layout.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "foveate/context.h"
#include "foveate/function.h"

namespace foveate {

struct BlockList {
  TensorView counts;   // [batch, head, line]
  TensorView indices;  // [batch, head, line, slot]
};

// A pair is kept if its block is listed as full, or as partial and the mask function holds.
struct BlockMask {
  std::int64_t block_queries, block_keys;
  BlockList partial;
  std::optional<BlockList> full;
};

struct MaskShape {
  std::int64_t batches, heads, queries, keys;

  bool operator==(const MaskShape&) const = default;
};

// Fills contiguous int32 lists, by rows of blocks and by columns. Without `full` lists, every
// block that keeps something is listed as partial.
void create_block_mask(const Context& context, const Function& mask, MaskShape shape,
                       const BlockMask& by_query, const BlockMask& by_key);

// [batch][head][row][word][2]: of each 32 tiles, those that keep something and those that keep all.
// It waits for the device.
std::vector<std::uint32_t> classify_tiles(const Context& context, const Function& mask,
                                          MaskShape shape, std::int64_t tile_queries,
                                          std::int64_t tile_keys);

struct MaskInputs {
  bool batch, head;
};
// Which of b and h flow into the mask's result.
MaskInputs inputs_of(const Function& mask);

}  // namespace foveate
