// The cache kernels. Small launches are bound by latency, so each thread moves one piece where the
// grid allows; larger ones stride.
#include "kernels/cache/cache.h"
#include "kernels/cache/copy.h"
#include "kernels/cache/gather.h"
#include "kernels/cache/write.h"
#include "kernels/cache/write_parts.h"
#include "kernels/common/dependent_launch.h"
#include "kernels/common/lanes.h"
#include "src/base/gpu.h"

namespace attn {
namespace {

constexpr int64_t kMaxBlocks = 1 << 15;  // Along one dimension.
constexpr int kRowThreads = 64;
constexpr int64_t kEnoughBlocks = 2048;  // To fill a large GPU.

constexpr int kCopyThreads = 1024;
constexpr int kMinCopyThreads = 128;
constexpr int kColumnBytes = 16;
constexpr int kMinCopyColumns = 4;  // In a block: two whole sectors.

unsigned blocks_for(int64_t count, int64_t per_block) {
  return static_cast<unsigned>(clamped<int64_t>(ceil_div(count, per_block), 1, kMaxBlocks));
}

// A row has a thread for each of its parts, unless there are enough blocks without that.
dim3 grid_for(int64_t rows, int64_t parts, int64_t per_block) {
  return {blocks_for(rows, 1),
          lesser(blocks_for(parts, per_block), blocks_for(kEnoughBlocks, rows))};
}

// Blocks take rows along x, and pieces along y.
template <class Job>
__global__ void __launch_bounds__(kRowThreads) move_rows_kernel(const ATTN_GRID_CONSTANT Job job) {
  wait_for_prior_kernel();
  allow_next_kernel();
  const auto rows = static_cast<unsigned>(job.rows());
  const auto pieces = static_cast<unsigned>(job.pieces());
  for (unsigned index = blockIdx.x; index < rows; index += gridDim.x) {
    auto row = job.read_row(static_cast<int32_t>(index));
    for (unsigned piece = blockIdx.y * kRowThreads + threadIdx.x; piece < pieces;
         piece += gridDim.y * kRowThreads) {
      job.move_piece(row, static_cast<int32_t>(piece));
    }
  }
}

// The lanes that share a part of a packed row.
struct PartTeam {
  static constexpr int kLanes = 16;
  int lane;

  ATTN_DEVICE static float sum(float x) {
    for (int other = kLanes / 2; other > 0; other /= 2) x += from_lane_xor(x, other);
    return x;
  }

  ATTN_DEVICE static float max(float x) {
    for (int other = kLanes / 2; other > 0; other /= 2) x = fmaxf(x, from_lane_xor(x, other));
    return x;
  }
};

// Blocks take rows. A team lies along the block's x.
__global__ void __launch_bounds__(PartTeam::kLanes* PackedWriteJob::kMaxParts)
    pack_rows_kernel(const ATTN_GRID_CONSTANT PackedWriteJob job) {
  wait_for_prior_kernel();
  allow_next_kernel();
  for (unsigned row = blockIdx.x; row < static_cast<unsigned>(job.rows()); row += gridDim.x) {
    job.move_part(static_cast<int32_t>(row), static_cast<int32_t>(threadIdx.y),
                  PartTeam{static_cast<int>(threadIdx.x)});
  }
}

// A block is a warp, and takes a head. Rows lie along x, and heads along y.
template <class Job>
__global__ void __launch_bounds__(kLanes) move_heads_kernel(const ATTN_GRID_CONSTANT Job job) {
  wait_for_prior_kernel();
  allow_next_kernel();
  const auto total = [](float sum) {
    for (int other = kLanes / 2; other > 0; other /= 2) sum += from_lane_xor(sum, other);
    return sum;
  };
  for (unsigned index = blockIdx.x; index < static_cast<unsigned>(job.rows()); index += gridDim.x) {
    auto row = job.read_row(static_cast<int32_t>(index));
    for (auto head = static_cast<int32_t>(blockIdx.y); head < job.heads(); head += gridDim.y)
      job.move_head(row, head, static_cast<int32_t>(threadIdx.x), kLanes, total);
  }
}

template <class Job>
void launch_rows(const Job& job, void* stream) {
  const dim3 grid = grid_for(job.rows(), job.pieces(), kRowThreads);
  gpu::launch_dependent(move_rows_kernel<Job>, grid, kRowThreads, 0, stream, job);
}

template <class Format>
void launch_rows(const NormedWriteJob<Format>& job, void* stream) {
  const dim3 grid(blocks_for(job.rows(), 1), blocks_for(job.heads(), 1));
  gpu::launch_dependent(move_heads_kernel<NormedWriteJob<Format>>, grid, kLanes, 0, stream, job);
}

// Returns whether the format has a kernel for such heads.
template <class Format>
bool launch_format(const WriteParams& p, void* stream) {
  if constexpr (Format::kGeneral) {
    launch_rows(WriteJobFor<Format>(p), stream);
  } else {
    constexpr int32_t kMostRows = 4096;  // With more, a warp takes several, and prepares only once.
    const PartsJob<Format> job(p, static_cast<int32_t>(blocks_for(kEnoughBlocks, p.num_tokens)));
    if (!job.fit()) return false;
    if (job.blocks() == 0) return true;
    const dim3 grid(job.blocks(), lesser(p.num_tokens, kMostRows));
    gpu::launch_dependent(move_parts_kernel<Format>, grid, kLanes, 0, stream, job);
  }
  return true;
}

void launch_rows(const PackedWriteJob& job, void* stream) {
  const dim3 block(PartTeam::kLanes, round_up(job.parts(), kLanes / PartTeam::kLanes));
  gpu::launch_dependent(pack_rows_kernel, blocks_for(job.rows(), 1), block, 0, stream, job);
}

using Column = Packed<uint32_t, kColumnBytes / 4>;

// The last column of a head may be short.
ATTN_DEVICE Column read_column(const CopyJob::Piece& piece) {
  if (piece.bytes == kColumnBytes) return load_as<Column>(piece.source);
  Column column{};
#pragma unroll
  for (int i = 0; i < kColumnBytes; ++i) {
    if (i < piece.bytes) column.part[i / 4] |= uint32_t{uint8_t(piece.source[i])} << (i % 4 * 8);
  }
  return column;
}

ATTN_DEVICE void write_column(const CopyJob::Piece& piece, const Column& column) {
  if (piece.bytes == kColumnBytes) return store_as(piece.destination, column);
#pragma unroll
  for (int i = 0; i < kColumnBytes; ++i) {
    if (i < piece.bytes) piece.destination[i] = char(column.part[i / 4] >> (i % 4 * 8));
  }
}

// A block owns some columns (x) of all pairs, and moves them in rounds of blockDim.y pairs.
__global__ void __launch_bounds__(kCopyThreads) copy_kernel(const ATTN_GRID_CONSTANT CopyJob job) {
  wait_for_prior_kernel();
  allow_next_kernel();
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t first = int64_t{blockIdx.x} * blockDim.x; first < job.columns(); first += stride) {
    for (int64_t round = 0; round < job.pairs(); round += blockDim.y) {
      const int64_t column = first + threadIdx.x;
      const int64_t pair = round + threadIdx.y;
      CopyJob::Piece piece;
      if (column < job.columns() && pair < job.pairs()) {
        piece = job.piece(static_cast<int32_t>(pair), column);
      }
      const Column bytes = read_column(piece);
      __syncthreads();  // Orders the reads of this round and earlier ones before its writes.
      write_column(piece, bytes);
    }
  }
}

}  // namespace

void launch_write(const WriteParams& params, void* stream) {
  if (params.num_tokens == 0) return;
  serve_write(
      params, [&](const PackedWriteJob& job) { launch_rows(job, stream); },
      [&]<class Format>(Format, const WriteParams& p) { return launch_format<Format>(p, stream); });
}

void launch_gather(const GatherParams& params, void* stream) {
  if (params.num_tokens > 0) visit_job(params, [&](const auto& job) { launch_rows(job, stream); });
}

void launch_copy(const CopyParams& params, void* stream) {
  const CopyJob job(params, kColumnBytes);
  if (job.pairs() == 0) return;
  const int pairs = lesser(job.pairs(), kCopyThreads / kMinCopyColumns);
  int columns = kMinCopyColumns;
  while (columns * pairs < kMinCopyThreads) columns *= 2;
  gpu::launch_dependent(copy_kernel, blocks_for(job.columns(), columns), dim3(columns, pairs), 0,
                        stream, job);
}

void load_cache_kernels() {
  for_each_write_format([]<class Format>(Format) {
    if constexpr (!Format::kGeneral) {
      gpu::load(move_parts_kernel<Format>);
    } else if constexpr (Format::kNorms) {
      gpu::load(move_heads_kernel<NormedWriteJob<Format>>);
    } else {
      gpu::load(move_rows_kernel<WriteJob<Format>>);
    }
  });
  for_each_format([](auto format) { gpu::load(move_rows_kernel<GatherJob<decltype(format)>>); });
  gpu::load(pack_rows_kernel);
  gpu::load(copy_kernel);
}

}  // namespace attn
