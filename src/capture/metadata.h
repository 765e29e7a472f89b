// Records a batch, and finds the pages that its run reads.
#pragma once

#include <unordered_map>

#include "kernels/common/params.h"
#include "src/capture/reader.h"
#include "src/formats/capture.h"

namespace attn {

std::unique_ptr<formats::IndicesT> make_indices(bool wide, std::vector<int64_t> values);

// Gives each page that is read a new id, in the order of first use. -1 for one out of range.
class Renumbering {
 public:
  Renumbering(int32_t num_pages, std::vector<int32_t>& original_ids)
      : num_pages_(num_pages), original_ids_(original_ids) {}

  int32_t operator()(int64_t page);

 private:
  int32_t num_pages_;
  std::vector<int32_t>& original_ids_;
  std::unordered_map<int64_t, int32_t> ids_;
};

// A batch that has nothing but lengths.
std::unique_ptr<formats::BatchT> record_lengths(DeviceReader& reader, int32_t requests,
                                                const IndexArray& q_offsets,
                                                const IndexArray& kv_lens);

// The first counts[r] pages of each request r.
std::unique_ptr<formats::PagesT> record_first_pages(DeviceReader& reader, const PageTable& table,
                                                    int32_t num_pages,
                                                    std::span<const int32_t> counts);

std::unique_ptr<formats::BatchT> record_batch(DeviceReader& reader, const ScheduleParams& p,
                                              int32_t num_tokens);

// Of both caches. `capture` already has its batch and its lists, whose slots this renumbers.
void record_pages(DeviceReader& reader, const RunParams& run, formats::CaptureT& capture);

}  // namespace attn
