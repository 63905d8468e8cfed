#include "src/ops/faults.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "src/common/text.h"
#include "src/cuda/mailbox.h"
#include "src/ops/backends.h"

namespace foveate {
namespace {

class Requirements {
 public:
  int number_of(const std::string& message) {
    const std::scoped_lock lock(mutex_);
    const auto number = std::ranges::find(messages_, message) - messages_.begin();
    if (number == std::ssize(messages_)) messages_.push_back(message);
    return static_cast<int>(number);
  }
  std::string message_of(int number) {
    const std::scoped_lock lock(mutex_);
    return messages_.at(number);
  }

 private:
  std::mutex mutex_;
  std::vector<std::string> messages_;
};

Requirements& requirements() {
  static auto& all = *new Requirements;
  return all;
}

std::string message_of(const FaultReport& report) {
  const auto [fault, caller, row, column, value] = report;
  switch (fault) {
    case Fault::kBlockCount:
      return concat("block_mask has an entry out of range: row ", row, " counts ", value,
                    " blocks, but must count from 0 to its list's width");
    case Fault::kBlockIndex:
      return concat("block_mask has an entry out of range: row ", row, " lists ", value,
                    " in slot ", column, ", but must list only blocks that the keys have");
    case Fault::kPage:
      return concat("block_table[", row, ", ", column, "] is ", value,
                    " but is in use, and so must be one of the cache's pages");
    case Fault::kLength:
      return concat("seq_lens[", row, "] is ", value,
                    " but must be from 0 to the number of keys that block_table can name");
    case Fault::kQueryStart:
      return concat("cu_seqlens_q[", row, "] is ", value,
                    " but the entries must start at 0, never fall, and not pass query's tokens");
    case Fault::kQueryCount:
      return concat("request ", row, " has ", value,
                    " queries but must have at most max_query_len");
    case Fault::kMaskIndex: return "mask_mod reads a tensor out of range";
    case Fault::kScoreIndex:
      return "score_mod reads a tensor out of range, at a pair that the mask keeps";
    case Fault::kScale:
      return concat(row == 0 ? "key_scale" : "value_scale", " of head ", column,
                    " is infinite, NaN or 0 but must be finite, and not 0");
    case Fault::kSlot:
      return concat("slots[", row, "] is ", value, " but must be one of the cache's slots, or -1");
    case Fault::kNarrowedKeys:
      return concat(R"(with precision="fp8", the requests in prefill must together have at most )",
                    value, " keys, where each counts the pages that it shares: split the batch");
    case Fault::kRequirement:
    case Fault::kNone: break;
  }
  return requirements().message_of(row);
}

[[noreturn]] void throw_fault(const FaultReport& report, bool of_earlier_call) {
  constexpr const char* kCalls[] = {" of flex_attention or block_sparse_attention",
                                    " of paged_attention",
                                    " of create_block_mask",
                                    " of indexer_topk",
                                    " of append_to_cache",
                                    " of mla_decode",
                                    ""};
  std::string message = message_of(report);
  if (of_earlier_call) {
    message +=
        concat(". The GPU found this in an earlier call", kCalls[static_cast<int>(report.caller)],
               ", whose results are not valid. Under FOVEATE_DEBUG=1 that call raises itself");
  }
  if (report.fault == Fault::kMaskIndex || report.fault == Fault::kScoreIndex) {
    throw IndexError(message);
  }
  throw ValueError(message);
}

}  // namespace

void raise_faults() {
  if (const auto report = cuda::take_report()) throw_fault(*report, true);
}

void require(const Context& context, const std::int32_t* broken, const std::string& message) {
  const auto backend = backend_for(context);
  Faults faults(context, Caller::kOther);
  backend->flag_any_positive(
      {broken, 1, faults.alarm(), Fault::kRequirement, requirements().number_of(message)});
  faults.raise();
}

Alarm Faults::alarm() {
  return {context_.device == kCpu ? &own_ : cuda::mailbox(context_.device), caller_};
}

bool Faults::raises_at_once() const {
  return context_.device == kCpu || cuda::waits_for_faults(context_);
}

void Faults::raise() const {
  if (own_.fault != Fault::kNone) throw_fault(own_, false);
  if (context_.device == kCpu || !raises_at_once()) return;
  cuda::wait_for(context_);
  if (const auto report = cuda::take_report()) throw_fault(*report, false);
}

}  // namespace foveate
