// Intel's matrix unit. These are written as assembly, since GCC's intrinsics do not say that they
// read memory.
#include "src/cpu/x86/amx.h"

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace foveate::cpu::amx {
namespace {

constexpr int kRowBytes = 64;
// Four tiles of sums, then two of rows and two of lanes.
constexpr int kRowTiles = 4, kLaneTiles = 6, kTiles = 8;

template <int kTile>
void load(const void* from, i64 stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}
template <int kTile>
void store(void* to, i64 stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}
template <int kTile>
void clear() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}
template <int kRow, int kColumn>
void add_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(2 * kRow + kColumn),
               "i"(kRowTiles + kRow), "i"(kLaneTiles + kColumn));
}

// One or two tiles each way.
template <int kRows, int kColumns>
void multiply_block(const PairProduct& product, i64 line, i64 lane) {
  const i64 width = product.width, stride = width * 4, row_size = product.row_size;
  const auto for_each_sum = [&](auto visit) {
    float* first = product.to + line * width + lane;
    visit.template operator()<0>(first);
    if constexpr (kColumns > 1) visit.template operator()<1>(first + kPairLines);
    if constexpr (kRows > 1) visit.template operator()<2>(first + kPairLines * width);
    if constexpr (kRows * kColumns > 2) {
      visit.template operator()<3>(first + kPairLines * (width + 1));
    }
  };
  for_each_sum([&]<int kTile>(const float* at) {
    product.accumulate ? load<kTile>(at, stride) : clear<kTile>();
  });
  const u16* rows = product.rows + line * row_size;
  const u32* lanes = product.lanes + lane;
  for (int left = product.depth; left > 0; left -= kPairDepth) {
    load<kRowTiles>(rows, row_size * 2);
    load<kLaneTiles>(lanes, stride);
    add_product<0, 0>();
    if constexpr (kColumns > 1) {
      load<kLaneTiles + 1>(lanes + kPairLines, stride);
      add_product<0, 1>();
    }
    if constexpr (kRows > 1) {
      load<kRowTiles + 1>(rows + kPairLines * row_size, row_size * 2);
      add_product<1, 0>();
      if constexpr (kColumns > 1) add_product<1, 1>();
    }
    rows += kPairDepth, lanes += kPairDepth / 2 * width;
  }
  for_each_sum([&]<int kTile>(float* at) { store<kTile>(at, stride); });
}

template <int kRows>
void multiply_lines(const PairProduct& product, int line) {
  int lane = 0;
  for (; lane + 2 * kPairLines <= product.width; lane += 2 * kPairLines) {
    multiply_block<kRows, 2>(product, line, lane);
  }
  if (lane < product.width) multiply_block<kRows, 1>(product, line, lane);
}

}  // namespace

bool request() {
  constexpr unsigned kFeatures = 7, kBf16AndTiles = 1U << 22 | 1U << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(kFeatures, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (edx & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// Another library may have shaped the tiles since.
void acquire() {
  struct alignas(64) {
    u8 palette = 1, unused[15] = {};
    u16 row_bytes[16] = {};
    u8 rows[16] = {};
  } shapes;
  for (int tile = 0; tile < kTiles; ++tile) {
    shapes.row_bytes[tile] = kRowBytes, shapes.rows[tile] = kPairLines;
  }
  asm volatile("ldtilecfg %0" ::"m"(shapes));
}

void release() { asm volatile("tilerelease"); }

void multiply(const PairProduct& product) {
  int line = 0;
  for (; line + 2 * kPairLines <= product.lines; line += 2 * kPairLines) {
    multiply_lines<2>(product, line);
  }
  if (line < product.lines) multiply_lines<1>(product, line);
}

}  // namespace foveate::cpu::amx
