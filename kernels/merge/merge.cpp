#include "kernels/merge/merge.h"

#include "kernels/cpu/thread_pool.h"
#include "kernels/merge/merge_row.h"

namespace attn {

void merge_on_host(const MergeParams& params, ThreadPool& pool) {
  const int64_t rows = int64_t{params.num_tokens} * params.heads;
  visit_format(params, [&]<class Format>(Format) {
    pool.for_each_step(rows, int64_t{params.dim} * params.num_partials, [&](int64_t index) {
      const MergeRow<Format> row(params, index);
      float lse = 0;
      for (int32_t i = 0; i < params.dim; i += Format::kWidth) lse = row.merge_run(i);
      row.write_lse(lse);
    });
  });
}

}  // namespace attn
