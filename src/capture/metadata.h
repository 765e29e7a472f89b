// Records a batch, and finds the pages that its run reads.
#pragma once

#include "kernels/common/params.h"
#include "src/capture/reader.h"
#include "src/formats/capture.h"

namespace attn {

std::unique_ptr<formats::BatchT> record_batch(DeviceReader& reader, const ScheduleParams& p,
                                              int32_t num_tokens);

// Of both caches. `capture` already has its batch and its lists, whose slots this renumbers.
void record_pages(DeviceReader& reader, const RunParams& run, formats::CaptureT& capture);

}  // namespace attn
