// The GPU's launch path, on the mock driver. No address here is ever read.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "foveate/expression.h"
#include "foveate/indexer.h"
#include "foveate/paged_attention.h"
#include "foveate/selected_attention.h"
#include "kernels/params/backward.h"
#include "kernels/params/decode.h"
#include "kernels/params/forward.h"
#include "src/common/text.h"
#include "src/cuda/stream_memory.h"
#include "src/plan/step_plans.h"
#include "src/tune/choice.h"
#include "src/tune/table.h"
#include "tests/mock/mock.h"

namespace foveate {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

class Launches : public testing::Test {
 protected:
  void SetUp() override {
    set_nvrtc_folders({FOVEATE_MOCK_FOLDER}, 13);
    fs::create_directories(folder_);
    setenv("FOVEATE_CACHE_DIR", folder_.c_str(), 1);
    for (const char* name : {"FOVEATE_TUNING_FILE", "FOVEATE_PORTABLE"}) unsetenv(name);
    // Each test has a device of its own, whose stream has no plans and whose results are unread.
    static int devices = 0;
    context_.device = devices++;
    context_.allocate = [&](std::size_t bytes) {
      allocations_.push_back(bytes);
      return address();
    };
    mock::device().on_launch = [&](const mock::Launch& launch) {
      kernels_.push_back(launch.kernel.substr(std::size("foveate")));
      if (kernels_.back() == "forward") forward_ = *static_cast<ForwardParams*>(*launch.arguments);
    };
  }
  void TearDown() override {
    mock::device() = {};
    unsetenv("FOVEATE_CACHE_DIR"), unsetenv("FOVEATE_PORTABLE");
    fs::remove_all(folder_);
  }

  void* address() { return reinterpret_cast<void*>(next_address_ += u64{1} << 36); }
  float* floats() { return static_cast<float*>(address()); }
  TensorView tensor(std::initializer_list<i64> sizes, DType dtype = DType::kBFloat16) {
    return dense_view(address(), dtype, context_.device, sizes);
  }
  AttentionArguments attention(i64 queries, i64 keys, DType dtype = DType::kBFloat16) {
    AttentionArguments arguments{};
    arguments.query = tensor({2, 8, queries, 128}, dtype);
    arguments.key = arguments.value = tensor({2, 8, keys, 128}, dtype);
    return arguments;
  }
  AttentionArguments window(i64 length, int width) {
    AttentionArguments arguments = attention(length, length);
    arguments.mask_mod =
        record_mask([&](Expr, Expr, Expr q, Expr kv) { return q >= kv && q - kv < width; });
    return arguments;
  }

  // The kernels that `call` launches.
  Names launched(const std::function<void()>& call) {
    kernels_.clear(), allocations_.clear();
    call();
    return kernels_;
  }
  Names forward(const AttentionArguments& arguments) {
    return launched([&] { flex_attention(context_, arguments, {arguments.query}); });
  }
  Names backward(const AttentionArguments& arguments, bool deterministic = false) {
    const TensorView &query = arguments.query, &key = arguments.key;
    return launched([&] {
      flex_attention_backward(context_, arguments, {query, floats()},
                              {query, nullptr, query, key, key, nullptr, nullptr, deterministic});
    });
  }
  std::vector<tune::Job> survey(const std::function<void()>& call) {
    tune::Steering steering{.surveys = true};
    context_.steering = &steering;
    EXPECT_EQ(launched(call), Names{});
    context_.steering = nullptr;
    return steering.jobs;
  }

  // As the tuner stores it, on a device that has made no call yet.
  void store(const std::string& key, const std::string& config) {
    std::ofstream(folder_ / "tuning.json") << "its content";
    std::ofstream(folder_ / "tuning.json.table")
        << tune::table_of("its content", {{mock::kName, tune::kernel_version(), key, config},
                                          {"Another", tune::kernel_version(), key, "usage=1"},
                                          {mock::kName, "other kernels", key, "usage=2"}});
    context_.device += 100;
  }

  fs::path folder_ = fs::path(testing::TempDir()) / concat("foveate-", getpid());
  Context context_;
  u64 next_address_ = 0;
  Names kernels_;
  std::vector<std::size_t> allocations_;
  ForwardParams forward_{};
};

TEST_F(Launches, EachCallGetsTheFirstFamilyThatSupportsIt) {
  AttentionArguments arguments = attention(512, 512);
  EXPECT_EQ(explain(context_, arguments).backend, "hopper");
  EXPECT_EQ(explain(context_, attention(512, 512, DType::kFloat32)).backend, "portable");
  setenv("FOVEATE_PORTABLE", "1", 1);
  EXPECT_EQ(explain(context_, arguments).backend, "portable");
  EXPECT_EQ(explain(context_, arguments, {}, true).backend, "portable");
}

TEST_F(Launches, ExplainingRunsNothing) {
  EXPECT_EQ(launched([&] { EXPECT_GT(explain(context_, attention(1, 8192)).splits, 1); }), Names{});
  EXPECT_TRUE(allocations_.empty());
  EXPECT_EQ(explain(context_, attention(512, 0), {}, true).backend, "none");
}

TEST_F(Launches, AKnownProblemGetsItsOwnTensorsAndNumbers) {
  for (const double scale : {0.5, 0.25}) {
    AttentionArguments arguments = attention(1, 8192);
    arguments.scale = scale;
    EXPECT_EQ(forward(arguments), (Names{"forward", "combine"}));
    EXPECT_EQ(forward_.key.opaque[0], reinterpret_cast<u64>(arguments.key.data));
    EXPECT_EQ(forward_.results.score_factor, scale);
  }
}

TEST_F(Launches, SmallScratchIsTheStreamsWhereNoOtherCallCouldOverwriteIt) {
  const auto scratch_of = [&](i64 queries) {
    forward(attention(queries, 8192));
    return forward_.results.split_statistics;
  };
  const auto is_allocated = [&](const float* scratch) {
    return allocations_.size() == 1 && reinterpret_cast<u64>(scratch) == next_address_;
  };
  const float* shared = scratch_of(1);
  EXPECT_TRUE(allocations_.empty());
  EXPECT_EQ(scratch_of(2), shared);
  EXPECT_TRUE(is_allocated(scratch_of(64)));
  {
    const auto another_call = cuda::StreamMemory::lease(jit::Stream(nullptr), context_.device);
    EXPECT_TRUE(is_allocated(scratch_of(1)));
  }
  EXPECT_EQ(scratch_of(1), shared);
  context_.stream = address();
  EXPECT_NE(scratch_of(1), shared);
  mock::device().capturing = true;
  EXPECT_TRUE(is_allocated(scratch_of(1)));
}

TEST_F(Launches, AStreamKeepsPlansExceptInACapture) {
  const Names planned{"bound", "classify", "refine", "forward"};
  EXPECT_EQ(forward(window(4096, 300)), planned);
  EXPECT_EQ(forward(window(4096, 300)), Names{"forward"});
  EXPECT_EQ(forward(window(4096, 301)), planned);
  mock::device().capturing = true;
  EXPECT_EQ(forward(window(4096, 300)), planned);
}

TEST_F(Launches, OneWaveOfFewTilesIsPlannedOnTheHost) {
  mock::device().capturing = true;
  const auto classes = [&](int width) {
    AttentionArguments arguments = window(640, width);
    arguments.config = "128x128-s2-regs";
    EXPECT_EQ(forward(arguments), Names{"forward"});
    const TileWord row = forward_.walk.plan.word(0, 0, 1, 3, 0);
    return std::pair{row.kept, row.kept & row.full};
  };
  EXPECT_EQ(classes(999), std::pair(0b1111U, 0b0111U));
  EXPECT_EQ(classes(256), std::pair(0b1110U, 0b0100U));
  EXPECT_EQ(classes(1), std::pair(0b1000U, 0U));
}

TEST_F(Launches, AMaskThatReadsATensorSharesItsPlanOnlyAsASnapshot) {
  const Names planned{"bound", "classify", "refine", "forward"};
  const TensorView ids = tensor({2048}, DType::kInt32);
  AttentionArguments arguments = attention(2048, 2048);
  arguments.mask_mod =
      record_mask([&](Expr, Expr, Expr q, Expr kv) { return q >= kv && Expr(ids)[kv] > 0; });
  for (const u64 snapshot : {0, 0, 1, 2}) {
    arguments.mask_snapshot = snapshot;
    EXPECT_EQ(forward(arguments), planned);
  }
  EXPECT_EQ(forward(arguments), Names{"forward"});
}

TEST_F(Launches, TheBackwardRouteFollowsTheMasksNumbers) {
  const auto passes = [&](int width, bool deterministic = false) {
    const Names names = backward(window(4096, width), deterministic);
    EXPECT_EQ(allocations_.size(), 1);
    return std::ranges::count(names, "backward") - 1;  // One sums the doubtful rows.
  };
  EXPECT_EQ(passes(3000), 1);
  EXPECT_EQ(passes(200), 2);
  EXPECT_EQ(passes(3000, true), 2);
}

TEST_F(Launches, CopiesOfTheRowsAreGivenUpIfTheySpill) {
  AttentionArguments arguments = attention(512, 512);
  arguments.query = arguments.key = arguments.value = tensor({1, 2, 512, 256});
  mock::device().spilled_bytes = [](const std::string& binary) {
    return binary.find("copied_columns = 0") == std::string::npos ? 64 : 0;
  };
  const Explanation found = explain(context_, arguments, {}, true);
  EXPECT_EQ(found.config, "dkv-64x64-s2-pair + dq-128x48-s2");
  EXPECT_EQ(found.spilled_bytes, 0);
}

TEST_F(Launches, RoundsCoverAllHeadsInLessMemoryThanTheInputs) {
  for (const i64 length : {1000, 8192, 30001}) {
    AttentionArguments arguments{};
    arguments.query = arguments.key = arguments.value = tensor({1, 37, length, 256});
    arguments.config = "dskv-64x64-s2-pair,splits=1";
    i64 heads = 0;
    mock::device().on_launch = [&](const mock::Launch& launch) {
      if (launch.kernel != "foveate_query_from_scores") return;
      const auto& params = *static_cast<FromScoresParams*>(*launch.arguments);
      EXPECT_EQ(params.stored.first_head, heads);
      heads += params.walk.schedule.tasks / params.walk.schedule.query_tiles;
    };
    backward(arguments);
    EXPECT_EQ(heads, 37);
    constexpr i64 kBytesOfRow = i64{4} * 256 * 2, kBytesOfTerms = 16;
    EXPECT_LE(allocations_.at(0), 37 * length * (kBytesOfRow + kBytesOfTerms));
  }
}

TEST_F(Launches, ARelayNeedsNoLaunchAfterIt) {
  const Names relayed = backward(window(4096, 3000)), added = backward(attention(4096, 4096));
  EXPECT_EQ(std::ranges::count(relayed, "begin_relay"), 1);
  EXPECT_EQ(std::ranges::count(relayed, "finish_query"), 0);
  EXPECT_EQ(added.back(), "finish_query");
}

TEST_F(Launches, SparseCallsAreSurveyedAndRun) {
  const SparseArguments sparse{tensor({1, 1, 64, 576}), tensor({1, 9000, 1, 576}),
                               tensor({1, 1, 2048}, DType::kInt32)};
  const IndexerArguments index{tensor({1, 1, 64, 128}), tensor({1, 9000, 128}),
                               tensor({1, 1, 64}, DType::kFloat32), 2048};
  const auto both = [&] {
    indexer_topk(context_, index, static_cast<int*>(address()));
    sparse_mla(context_, sparse, {address(), floats()});
  };
  const std::vector<tune::Job> jobs = survey(both);
  ASSERT_EQ(jobs.size(), 2);
  EXPECT_EQ(launched(both), (Names{"index", "select", "gather", "finish"}));
  tune::set_results(context_.device, {{jobs[1].key, "64x64,splits=1"}});
  EXPECT_EQ(launched(both), (Names{"index", "select", "gather"}));
  EXPECT_EQ(survey(both).size(), 1);
}

TEST_F(Launches, SelectedAttentionMakesItsSetsFirst) {
  const auto single = [&](std::int64_t heads, std::int64_t length) {
    return tensor({1, heads, length, 64}, DType::kFloat32);
  };
  SelectedArguments arguments{single(8, 1), single(2, 8192), single(2, 8192),
                              tensor({1, 2, 1, 16}, DType::kInt64), 64};
  const auto attend = [&] { selected_attention(context_, arguments, {address(), floats()}); };
  EXPECT_EQ(launched(attend), (Names{"sets", "gather", "finish"}));
  EXPECT_EQ(survey(attend).size(), 1);
  EXPECT_EQ(explain(context_, arguments).route, "gather");
  EXPECT_THROW(selected_attention(context_, arguments, {nullptr, floats()}), ValueError);
  arguments.local_key = single(2, 128);
  EXPECT_THROW(attend(), ValueError);  // It lacks its value.
}

TEST_F(Launches, ShortRequestsTakeThreeLaunchesAndLongOnesRunBesideThem) {
  const TensorView cache = tensor({99, 16, 2, 128});
  PagedArguments arguments{tensor({300, 8, 128}), cache, cache, tensor({20, 400}, DType::kInt32),
                           tensor({20}, DType::kInt32)};
  arguments.cu_seqlens_q = tensor({21}, DType::kInt32);
  const auto attend = [&] { paged_attention(context_, arguments, arguments.query); };
  const Names mixed = launched(attend);
  EXPECT_EQ(Names(mixed.end() - 4, mixed.end()),
            (Names{"plan_decode", "decode", "forward", "merge_decode"}));
  EXPECT_TRUE(forward_.runs_beside);
  arguments.max_query_len = 20;
  EXPECT_EQ(launched(attend), (Names{"plan_decode", "decode", "merge_decode"}));
  arguments.block_table = tensor({20, 4}, DType::kInt32);
  EXPECT_EQ(launched(attend), (Names{"decode", "merge_decode"}));
}

TEST_F(Launches, TheLayersOfAStepShareThePlansOfMasksWithoutTensors) {
  const TensorView cache = tensor({99, 16, 8, 64}), ends = tensor({20}, DType::kInt32);
  PagedArguments arguments{tensor({3000, 32, 64}), cache, cache, tensor({20, 400}, DType::kInt32),
                           tensor({20}, DType::kInt32)};
  arguments.cu_seqlens_q = tensor({21}, DType::kInt32);
  const auto layer = [&](const Function& mask) {
    arguments.mask_mod = mask, arguments.key_cache.data = address();
    return launched([&] { paged_attention(context_, arguments, arguments.query); });
  };
  const auto window = [](int width) {
    return record_mask([&](Expr, Expr, Expr q, Expr kv) { return q >= kv && q - kv < width; });
  };
  const Names alone = layer(window(99)), later{"decode", "forward", "merge_decode"};
  StepPlans step([&](std::size_t /*bytes*/) { return address(); });
  context_.step = &step;
  EXPECT_EQ(layer(window(99)), alone);
  const ForwardParams first = forward_;
  EXPECT_EQ(layer(window(500)), Names(alone.begin() + 1, alone.end()));  // It has the segments.
  EXPECT_NE(forward_.pages.table, first.pages.table);
  EXPECT_EQ(layer(window(99)), later);
  EXPECT_EQ(forward_.pages.table, first.pages.table);
  EXPECT_EQ(forward_.walk.plan.words, first.walk.plan.words);
  EXPECT_EQ(forward_.key.opaque[0], reinterpret_cast<u64>(arguments.key_cache.data));
  const Function reads =
      record_mask([&](Expr b, Expr, Expr, Expr kv) { return kv < Expr(ends)[b]; });
  layer(reads);
  EXPECT_EQ(layer(reads), alone);
}

TEST_F(Launches, EightBitsMakeTheirCopiesFirstAndOnceForKeysThatBatchesShare) {
  AttentionArguments arguments = attention(4096, 4096);
  arguments.precision = Precision::kFp8;
  EXPECT_EQ(forward(arguments), (Names{"sample_keys", "narrow_keys", "narrow_queries", "forward"}));
  constexpr std::size_t kCopy = std::size_t{2} * 8 * 4096 * 128;
  EXPECT_NEAR(std::ranges::max(allocations_), 3.1 * kCopy, 0.1 * kCopy);
  arguments.key = arguments.value = tensor({1, 8, 4096, 128});
  forward(arguments);
  EXPECT_NEAR(std::ranges::max(allocations_), 2.1 * kCopy, 0.1 * kCopy);
  EXPECT_EQ(forward_.narrowed.streams_per_batch, 0);
}

TEST_F(Launches, DivisorsAreExactUpToTheLongestRequest) {
  for (const u32 size : {1U, 2U, 3U, 7U, 48U, 255U, 4097U, (1U << 30) - 1, 1U << 30}) {
    const u32 last = 0x7fffffff / size * size;
    for (const u32 key : {0U, size - 1, size, last - 1, last, 0x7fffffffU}) {
      EXPECT_EQ(Divisor::of(size).divide(key), key / size);
    }
  }
}

TEST_F(Launches, StoredResultsApplyUnlessACallIsDeterministic) {
  const auto paged = [&](bool deterministic) {
    const TensorView cache = tensor({99, 64, 8, 128});
    PagedArguments arguments{tensor({2, 8, 1, 128}), cache, cache, tensor({2, 40}, DType::kInt32),
                             tensor({2}, DType::kInt32)};
    arguments.deterministic = deterministic;
    return arguments;
  };
  const std::vector<tune::Job> jobs =
      survey([&] { paged_attention(context_, paged(false), paged(false).query); });
  store(jobs.at(0).key, "decode-s2-b2");
  EXPECT_EQ(explain(context_, paged(false)).config, "decode-s2-b2");
  EXPECT_EQ(explain(context_, paged(false)).why_config, "tuned");
  EXPECT_TRUE(explain(context_, paged(true)).why_config.ends_with("ignores timings"));
}

TEST_F(Launches, ATableThatIsOutOfDateIsNamedAndUnused) {
  store(survey([&] { forward(attention(512, 512)); }).at(0).key, "64x32-s3-smem");
  std::ofstream(folder_ / "tuning.json") << "a copy from another machine";
  testing::internal::CaptureStderr();
  EXPECT_EQ(explain(context_, attention(512, 512)).why_config, "the rules' choice");
  EXPECT_NE(testing::internal::GetCapturedStderr().find("foveate cache merge"), std::string::npos);
}

}  // namespace
}  // namespace foveate
