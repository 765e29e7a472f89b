// How a block of a token-by-token kernel serves its requests. The kernels differ in their `Tile`,
// which holds the block's rows of a state.
#pragma once

#include "kernels/common/dependent_launch.h"
#include "kernels/portable/recur/feeder.h"
#include "kernels/recur/chunks.h"
#include "src/base/gpu.h"

namespace attn::recur {

constexpr int kCodeBytes = 32 << 10;
constexpr int32_t kMostTiles = 4;

struct Grid {
  int32_t tiles = 1;  // In a block.
  dim3 blocks;

  // `resident` blocks fit on an SM.
  Grid(const RunParams& p, int32_t resident) {
    // Past this many requests a block takes several, so that padding costs few empty blocks.
    constexpr int32_t kMostRequests = 64;
    constexpr int32_t kMultiprocessors = 128;
    const Problem& problem = p.problem;
    const int32_t requests = clamped(p.num_requests, 1, kMostRequests);
    const int32_t head_tiles = ceil_div(problem.dim_v, kTileRows);
    while (tiles < kMostTiles && problem.dim_v % (2 * tiles * kTileRows) == 0 &&
           requests * problem.v_heads * (head_tiles / tiles) > resident * kMultiprocessors)
      tiles *= 2;
    blocks = dim3(head_tiles / tiles, problem.v_heads, requests);
  }
};

// Plans and calls like today's models' have instances of their own, with half the code.
constexpr int32_t kUsualDim = 128;

inline bool is_usual(const RunParams& p) {
  const Problem& problem = p.problem;
  return problem.dtype == ATTN_DTYPE_BF16 && problem.dim_k == kUsualDim &&
         problem.dim_v == kUsualDim && !p.drafts_apart && !p.slots.wide;
}

// Spells out what is_usual has found, so that the compiler drops the code for all else.
ATTN_DEVICE RunParams as_usual(RunParams p) {
  p.problem.dtype = ATTN_DTYPE_BF16;
  p.problem.dim_k = kUsualDim;
  p.problem.dim_v = kUsualDim;
  p.drafts_apart = false;
  p.slots.wide = false;
  return p;
}

// Tokens take two places in turn, so that one barrier for each keeps their writers from readers.
class TokenPair {
 public:
  ATTN_DEVICE Token& next() {
    __shared__ Token tokens[2];
    turn_ ^= 1;
    return tokens[turn_];
  }

 private:
  int turn_ = 0;
};

// Shared memory allows no initialisers.
template <class T>
union Uninitialised {
  ATTN_DEVICE Uninitialised() {}
  T value;
};

// The block's values of every `step`th row.
ATTN_DEVICE void clear_output(const RunParams& p, const Place& place, Range rows, int32_t step) {
  const attn_dtype dtype = p.problem.dtype;
  const auto own = static_cast<int32_t>(threadIdx.x);
  if (own >= rows_of(p.problem, place)) return;
  ATTN_ROLLED
  for (int32_t row = rows.begin; row < rows.end; row += step)
    store_float(p.out.at(row, place.head) + (place.first_row + own) * float_bytes(dtype), dtype, 0);
}

template <class Tile>
ATTN_DEVICE void serve_request(const RunParams& p, const Request& request, const Place& place,
                               TokenPair& tokens, Tile& tiles) {
  Feeder feeder(p, request, place);  // First, as an SM's loads return in order.
  tiles.fetch(request.is_new ? nullptr : p.state.recurrent.at(request.slot, place.head));
  feeder.await_start();
  char* out = p.out.at(request.begin, place.head);

  ATTN_ROLLED
  for (int32_t t = 0; t < request.tokens; ++t, out += p.out.token_stride) {
    if (const int32_t parent = parent_of(p, request, t); parent != t - 1) {
      __threadfence();  // This very thread has stored it.
      tiles.fetch(destination_of(p, request, parent, place.head));
      feeder.return_to(parent);
    }
    Token& token = tokens.next();
    feeder.prepare(token);
    if (t + 1 < request.tokens) feeder.fetch(t + 1);
    char* const destination = destination_of(p, request, t, place.head);
    __syncthreads();  // Orders this token's writes before its reads, and the last one's reads.
    if (t == 0) feeder.draw_ticket();

    tiles.advance(token, out, destination, /*goes_on=*/t + 1 < request.tokens);
    if (stores_apart(p, request)) feeder.store_draft(t);
  }
  feeder.finish();
}

// Blocks take rows of a state along x, value heads along y, and requests along z.
template <class Tile>
ATTN_DEVICE void serve_batch(const RunParams& p, int32_t rows) {
  const auto head = static_cast<int32_t>(blockIdx.y);
  const Place place{head, p.problem.group.quotient(head), static_cast<int32_t>(blockIdx.x) * rows,
                    rows};
  const auto first = static_cast<int32_t>(blockIdx.z);
  const auto step = static_cast<int32_t>(gridDim.z);
  if (first < p.num_requests && threadIdx.x == 0) {
    const int64_t slot_words = int64_t{first} * p.slots_stride * (p.slots.wide ? 2 : 1);
    prefetch_line(static_cast<const int32_t*>(p.slots.data) + slot_words);
    prefetch_line(p.tickets_of(first, place.k_head));
  }
  // These lie in shared memory: a spilt register would be read back behind the state's loads.
  __shared__ Header header;
  __shared__ Uninitialised<Request> current;
  Request& request = current.value;
  const bool reads = threadIdx.x == 0;
  Entry entry = p.workspace.entries[first];
  if (reads) header = *p.workspace.header;
  Tile tiles(p.problem, place);
  wait_for_prior_kernel();
  allow_next_kernel();

  TokenPair tokens;
  ATTN_ROLLED
  for (int32_t r = first;; r += step) {
    if (reads && r < served_requests(p, header)) request = read_request(p, r, entry);
    __syncthreads();  // Publishes them.
    if (r >= served_requests(p, header)) break;
    if (request.slot == kNoSlot) {
      clear_output(p, place, {request.begin, request.begin + request.tokens}, 1);
    } else if (!is_chunked(p, request)) {
      serve_request(p, request, place, tokens, tiles);
    }
    if (r + step >= served_requests(p, header)) break;
    __syncthreads();  // All are done with the request.
    entry = p.workspace.entries[r + step];
  }
  report_header_fault(p, header);
  const Range padding = padding_rows(p, header);
  clear_output(p, place, {padding.begin + first, padding.end}, step);
  tiles.close();
}

}  // namespace attn::recur
