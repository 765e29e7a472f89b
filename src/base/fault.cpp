#include "src/base/fault.h"

#include "src/base/error.h"

#include <array>

namespace attn {
namespace {

struct Description {
  const char* subject;  // What the fault's index counts.
  const char* problem;
};

// From ATTN_FAULT_OFFSETS on.
constexpr auto kDescriptions = std::to_array<Description>({
    {"request",
     "its offsets are negative, decrease, or pass max_tokens or the end of their tensor"},
    {"request", "it has more queries than max_query_len"},
    {"request", "its KV length is negative, or more than max_kv_len or than the keys it has"},
    {"request or pair", "a page id is outside the cache, or the page table has no entry for a key"},
    {"token, pair or request", "its slot is past the end of the cache or the state"},
    {"token", "its position is outside the cos_sin table"},
    {"request", "its tree length, a tree position or its list of spans is out of range"},
    {"request", "a block index is below -1, or a list's length is out of range"},
    {"request", "prefix groups are out of range or out of order"},
    {nullptr, "the workspace was last scheduled by another plan, or never: call attn_schedule"},
    {"request", "its draft's length, accepted count or one of its parents is out of range"},
});
static_assert(kDescriptions.size() == ATTN_FAULT_DRAFT);

}  // namespace

attn_fault decode_fault(uint64_t record) {
  if (record == 0) return {.kind = ATTN_FAULT_NONE};
  const uint64_t kind = record & UINT32_MAX;
  const int64_t index = INT32_MAX - static_cast<int64_t>(record >> 32);
  if (kind < 1 || kind > kDescriptions.size() || index < 0) {
    fail(ATTN_ERROR_INVALID, "record is ", record,
         ", which no kernel writes: zero a status record before its first use");
  }
  return {.kind = static_cast<attn_fault_kind>(kind), .index = index};
}

void raise_fault(uint64_t record) {
  if (record == 0) return;
  const attn_fault fault = decode_fault(record);
  const Description& description = kDescriptions[fault.kind - 1];
  if (description.subject == nullptr) fail(ATTN_ERROR_METADATA, description.problem);
  fail(ATTN_ERROR_METADATA, description.subject, " ", fault.index, ": ", description.problem);
}

}  // namespace attn
