#include "kernels/cache/cache.h"

#include "kernels/cache/copy.h"
#include "kernels/cache/gather.h"
#include "kernels/cache/write.h"
#include "kernels/cpu/thread_pool.h"

#include <cstring>
#include <initializer_list>

namespace attn {
namespace {

template <class Job>
void move_rows(const Job& job, ThreadPool& pool) {
  pool.for_each_step(job.rows(), int64_t{job.pieces()} * kVectorRun, [&](int64_t index) {
    auto row = job.read_row(static_cast<int32_t>(index));
    for (int32_t piece = 0; piece < job.pieces(); ++piece) job.move_piece(row, piece);
  });
}

template <class Format>
void move_rows(const NormedWriteJob<Format>& job, ThreadPool& pool) {
  const int64_t values = int64_t{job.heads()} * job.pieces_of(Head::kK) * kVectorRun;
  pool.for_each_step(job.rows(), values, [&](int64_t index) {
    auto row = job.read_row(static_cast<int32_t>(index));
    for (int32_t head = 0; head < job.heads(); ++head)
      job.move_head(row, head, 0, 1, [](float sum) { return sum; });
  });
}

void move_rows(const PackedWriteJob& job, ThreadPool& pool) {
  pool.for_each_step(job.rows(), PackedFormat::kDimV, [&](int64_t token) {
    for (int32_t part = 0; part < job.parts(); ++part)
      job.move_part(static_cast<int32_t>(token), part, LoneLane{});
  });
}

}  // namespace

void write_on_host(const WriteParams& params, ThreadPool& pool) {
  serve_write(
      params, [&](const PackedWriteJob& job) { move_rows(job, pool); },
      [&]<class Format>(Format, const WriteParams& p) {
        move_rows(WriteJobFor<Format>(p), pool);
        return true;
      });
}

void gather_on_host(const GatherParams& params, ThreadPool& pool) {
  visit_job(params, [&](const auto& job) { move_rows(job, pool); });
}

void copy_on_host(const CopyParams& params, ThreadPool& pool) {
  constexpr int32_t kColumnBytes = 4096;
  const CopyJob job(params, kColumnBytes);
  pool.for_each_step(job.columns(), int64_t{job.pairs()} * params.cache.dim_qk,
                     [&](int64_t column) {
                       for (int32_t pair = 0; pair < job.pairs(); ++pair) {
                         const CopyJob::Piece piece = job.piece(pair, column);
                         if (piece.bytes > 0)
                           std::memmove(piece.destination, piece.source, piece.bytes);
                       }
                     });
}

}  // namespace attn
