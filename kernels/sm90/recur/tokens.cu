// The gated delta rule token by token on Hopper, for bf16 heads of 128 with an fp32 state.
//
// It is the portable kernel, but TMA moves the state to shared memory and back. There, the loads of
// one block hold up the shuffles and small loads of the SM's other blocks.
#include "kernels/common/code_prefetch.h"
#include "kernels/common/warmer.h"
#include "kernels/portable/recur/serve.h"
#include "kernels/portable/recur/state_tile.h"
#include "kernels/sm90/ptx/copy.h"
#include "kernels/sm90/recur/launch.h"

namespace attn::recur::sm90 {
namespace {

using namespace attn::sm90;

constexpr int kResident = 3;  // Blocks on an SM.

// Each warp moves its own rows of each tile, and so waits for no other.
class SharedTiles : StateTile<ATTN_DTYPE_F32> {
 public:
  ATTN_DEVICE SharedTiles(const Problem& /*problem*/, const Place& place) : place_(place) {
    if (lane_id() < kMostTiles) arrived(lane_id()).init(1);
    fence_async_proxy();  // Before TMA counts bytes on them.
    __syncwarp();
  }

  // Starts to load a head's state, or zeros for NULL.
  ATTN_DEVICE void fetch(const char* head) {
    close();
    if (head == nullptr) return clear();
    parity_ ^= 1;
    if (!elect_one()) return;
#pragma unroll 1
    for (int tile = 0; tile < tiles(); ++tile) {
      arrived(tile).arrive_expecting(kWarpBytes);
      copy_run(rows(tile), head + offset(tile), kWarpBytes, arrived(tile));
    }
  }

  // Takes a token, whose output starts at `out`. It then stores the state at `head`, unless that is
  // NULL.
  ATTN_DEVICE void advance(const Token& token, char* out, char* head, bool /*goes_on*/) {
    close();
#pragma unroll 1
    for (int tile = 0; tile < tiles(); ++tile) {
      arrived(tile).wait(parity_);
      for_each_piece(
          [&](int row, int piece) { store_as(s_[row][piece], own_piece(tile, row, piece)); });
      float values[kRows];
      recur(token, own_row(tile), values);
      for_each_piece([&](int row, int piece) {
        own_piece(tile, row, piece) = load_as<Float4>(s_[row][piece]);
      });
      fence_async_proxy();  // Before TMA reads them, or the next request's overwrite them.
      __syncwarp();
      if (head != nullptr && elect_one()) store_run(head + offset(tile), rows(tile), kWarpBytes);
      if (own_lane() == 0)
        store_values(out, ATTN_DTYPE_BF16, place_.first_row + own_row(tile), values);
    }
  }

  // Returns when shared memory is free again.
  ATTN_DEVICE void close() const {
    if (elect_one()) wait_for_stored_runs();
    __syncwarp();
  }

 private:
  static constexpr int kWarps = kThreads / kLanes;
  static constexpr int kWarpBytes = kTileBytes / kWarps;
  static constexpr int kRowBytes = kTileBytes / kTileRows;

  ATTN_DEVICE int tiles() const { return place_.rows / kTileRows; }

  ATTN_DEVICE void clear() const {
#pragma unroll 1
    for (int tile = 0; tile < tiles(); ++tile)
      for_each_piece([&](int row, int piece) { own_piece(tile, row, piece) = {}; });
  }

  ATTN_DEVICE Barrier& arrived(int tile) const {
    __shared__ Barrier barriers[kWarps][kMostTiles];
    return barriers[warp_][tile];
  }

  // The warp's, in shared memory and in a head.
  ATTN_DEVICE char* rows(int tile) const {
    extern __shared__ __align__(1024) char memory[];
    return memory + (tile * kWarps + warp_) * kWarpBytes;
  }
  ATTN_DEVICE int offset(int tile) const {
    return place_.first_row * kRowBytes + (tile * kWarps + warp_) * kWarpBytes;
  }

  ATTN_DEVICE Float4& own_piece(int tile, int row, int piece) const {
    char* const own = rows(tile) + (lane_id() / kRowLanes * kRows + row) * kRowBytes;
    return *reinterpret_cast<Float4*>(own + first_key(piece) * kBytes);
  }

  const Place& place_;
  int warp_ = warp_id();
  uint32_t parity_ = 1;  // Of the last load.
};

__global__ void __launch_bounds__(kThreads, kResident)
    tokens_kernel(const __grid_constant__ RunParams p, const int32_t rows, const bool knows_code) {
  if (knows_code) prefetch_code(own_code(&p), kCodeBytes);
  __shared__ ParameterWarmer<kThreads / kLanes> warmer;
  warmer.warm(p);
  serve_batch<SharedTiles>(as_usual(p), rows);
}

}  // namespace

void load_tokens() {
  load_portable();
  cuda::load(tokens_kernel, size_t{kMostTiles} * kTileBytes);
}

void launch_tokens(const RunParams& p, void* stream) {
  if (!is_usual(p)) return launch_portable(p, stream);  // It gives the same bits.
  const Grid grid(p, kResident);
  cuda::launch_dependent(tokens_kernel, grid.blocks, kThreads, size_t{kTileBytes} * grid.tiles,
                         stream, p, grid.tiles * kTileRows, knows_code_address());
}

}  // namespace attn::recur::sm90
