#include "src/jit/disk_cache.h"

#include <gtest/gtest.h>

#include <fstream>
#include <random>

#include "src/common/text.h"

namespace foveate::jit {
namespace {

namespace fs = std::filesystem;

class DiskCache : public testing::Test {
 protected:
  void SetUp() override { write_entry(folder_, "key", binary_); }
  void TearDown() override { fs::remove_all(folder_); }
  fs::path entry() const { return fs::directory_iterator(folder_)->path(); }
  void replace_entry(const std::string& bytes) const {
    std::ofstream(entry(), std::ios::binary) << bytes;
  }

  fs::path folder_ = fs::path(testing::TempDir()) / concat("foveate-", std::random_device{}());
  Binary binary_{std::string("cu\0bin", 6), "log"};
};

TEST_F(DiskCache, GivesBackWhatWasWritten) {
  const Binary read = read_entry(folder_, "key").value_or(Binary{});
  EXPECT_EQ(read.cubin, binary_.cubin);
  EXPECT_EQ(read.log, binary_.log);
  EXPECT_FALSE(read_entry(folder_, "another key"));
}

TEST_F(DiskCache, NamesAnEntryByFnv1a) {
  write_entry(folder_ / "named", "a", binary_);
  EXPECT_TRUE(fs::exists(folder_ / "named" / "af63dc4c8601ec8c.kernel"));
}

TEST_F(DiskCache, NoticesEveryTruncationAndEveryChangedByte) {
  const std::string whole = concat(std::ifstream(entry(), std::ios::binary).rdbuf());
  for (std::size_t at = 0; at < whole.size(); ++at) {
    replace_entry(whole.substr(0, at));
    EXPECT_FALSE(read_entry(folder_, "key")) << at;
    replace_entry(std::string(whole).replace(at, 1, 1, static_cast<char>(~whole[at])));
    EXPECT_FALSE(read_entry(folder_, "key")) << at;
  }
}

TEST_F(DiskCache, NoticesAnEntryUnderAnotherKeysName) {
  const fs::path other = folder_ / "other";
  write_entry(other, "another key", binary_);
  const fs::path name = fs::directory_iterator(other)->path();
  fs::remove(name);
  write_entry(other, "key", binary_);
  fs::rename(fs::directory_iterator(other)->path(), name);
  EXPECT_FALSE(read_entry(other, "another key"));
}

TEST_F(DiskCache, AnUnwritableFolderIsNoFailure) {
  const fs::path below_a_file = entry() / "folder";
  write_entry(below_a_file, "key", binary_);
  EXPECT_FALSE(read_entry(below_a_file, "key"));
}

}  // namespace
}  // namespace foveate::jit
