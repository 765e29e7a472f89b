// Turns a capture back into the arguments of the calls that it records.
#pragma once

#include "src/verify/replay_buffers.h"

namespace attn::test {

// Gives a capture that has no tensors seeded normal inputs. It stays without a result.
void invent_inputs(formats::CaptureT& capture);

// A run's packed output and optional LSE.
struct Outputs {
  std::vector<uint8_t> out;
  std::vector<uint8_t> lse;
};

// All but the workspace. Inputs are packed, and the page table is CSR.
struct Arguments {
  Arguments(const formats::CaptureT& capture, const Place& place);
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;

  [[nodiscard]] Outputs outputs(const Fetch& fetch) const;

  attn_batch batch{sizeof batch};
  attn_cache_desc cache{sizeof cache};  // Paged plans only.
  attn_page_table table{sizeof table};
  attn_cache_desc extra_cache{sizeof extra_cache};  // The caller makes run.extra_cache from it.
  attn_page_table extra_table{sizeof extra_table};
  attn_run_args run{sizeof run};

 private:
  void place_out(const formats::ShapedTensor& out, const Place& place);

  uint64_t out_row_bytes_ = 0;
  uint64_t out_stride_bytes_ = 0;
};

}  // namespace attn::test
