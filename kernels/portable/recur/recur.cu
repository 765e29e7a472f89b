// The gated delta rule, token by token, with the state in registers.
//
// Decode is bound by memory: it reads and writes each state once. The rows of a state do not depend
// on each other, so a block takes 32 of them, which gives 128 blocks for one request of 32 heads.
// Each block convolves its head's q and k for itself. A long request is bound by the latency of a
// token: one barrier, with the next token's loads in flight.
#include "kernels/common/dependent_launch.h"
#include "kernels/portable/recur/feeder.h"
#include "kernels/portable/recur/state_tile.h"
#include "kernels/recur/chunks.h"
#include "src/base/gpu.h"

namespace attn::recur {
namespace {

// Past this many requests a block takes several, so that a batch's padding costs few empty blocks.
constexpr int32_t kMaxGridRequests = 64;

// Plans and calls like today's models' have instances of their own, with half the code.
constexpr int32_t kUsualDim = 128;

bool is_usual(const RunParams& p) {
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

// The block's values of every `step`th row.
ATTN_DEVICE void clear_output(const RunParams& p, const Place& place, Range rows, int32_t step) {
  const attn_dtype dtype = p.problem.dtype;
  const int32_t value = place.first_row + static_cast<int32_t>(threadIdx.x % kBlockRows);
  const auto first = static_cast<int32_t>(threadIdx.x / kBlockRows);
  if (value >= p.problem.dim_v) return;
  ATTN_ROLLED
  for (int32_t row = rows.begin + first * step; row < rows.end;
       row += kThreads / kBlockRows * step) {
    store_float(p.out.at(row, place.head) + value * float_bytes(dtype), dtype, 0);
  }
}

template <class Tile>
ATTN_DEVICE void serve_request(const RunParams& p, const Request& request, const Place& place,
                               TokenPair& tokens) {
  const attn_dtype dtype = p.problem.dtype;
  Tile tile(p.problem, place);
  typename Tile::Fetched start;
  if (!request.is_new) tile.fetch(p.state.recurrent.at(request.slot, place.head), start);
  Feeder feeder(p, request, place);
  tile.assign(start);
  char* out = p.out.at(request.begin, place.head) +
              (place.first_row + Tile::own_row()) * float_bytes(dtype);

  ATTN_ROLLED
  for (int32_t t = 0; t < request.tokens; ++t, out += p.out.token_stride) {
    if (const int32_t parent = parent_of(p, request, t); parent != t - 1) {
      typename Tile::Fetched branch;  // This very thread has stored it.
      tile.fetch(destination_of(p, request, parent, place.head), branch);
      tile.assign(branch);
      feeder.return_to(parent);
    }
    Token& token = tokens.next();
    feeder.prepare(token);
    if (t + 1 < request.tokens) feeder.fetch(t + 1);
    char* const destination = destination_of(p, request, t, place.head);
    __syncthreads();  // Orders this token's writes before its reads, and the last one's reads.
    if (t == 0) feeder.draw_ticket();

    float values[Tile::kRows];
    tile.advance(token, values);
    if (destination != nullptr) tile.store(destination);
    if (tile.has_rows() && Tile::own_lane() == 0) store_floats(out, dtype, values);
    if (stores_apart(p, request)) feeder.store_draft(t);
  }
  feeder.finish();
}

// Blocks take rows of a state along x, value heads along y, and requests along z.
template <class Tile>
ATTN_DEVICE void serve_batch(const RunParams& p) {
  const auto head = static_cast<int32_t>(blockIdx.y);
  const Place place{head, p.problem.group.quotient(head),
                    static_cast<int32_t>(blockIdx.x) * kBlockRows};
  const auto first = static_cast<int32_t>(blockIdx.z);
  const auto step = static_cast<int32_t>(gridDim.z);
  if (first < p.num_requests) {
    const int64_t slot_words = int64_t{first} * p.slots_stride * (p.slots.wide ? 2 : 1);
    prefetch(static_cast<const int32_t*>(p.slots.data) + slot_words);
    prefetch(tickets_of(p, first, place));
  }
  const Header& header = *p.workspace.header;
  bool has_request = first < served_requests(p, header);
  Entry entry = p.workspace.entries[first];
  wait_for_prior_kernel();
  allow_next_kernel();

  TokenPair tokens;
  ATTN_ROLLED
  for (int32_t r = first; has_request;) {
    const Request request = read_request(p, r, entry);
    if (request.slot == kNoSlot) {
      clear_output(p, place, {request.begin, request.begin + request.tokens}, 1);
    } else if (!is_chunked(p, request)) {
      serve_request<Tile>(p, request, place, tokens);
    }
    r += step;
    has_request = r < p.num_requests && r < header.requests;
    entry = p.workspace.entries[has_request ? r : first];
  }
  report_header_fault(p, header);
  const Range padding = padding_rows(p, header);
  clear_output(p, place, {padding.begin + first, padding.end}, step);
}

// Four blocks on an SM keep 64 KB of fp32 state in flight. On AMD this counts the waves on a SIMD,
// and more than two would spill.
#ifdef __HIPCC__
template <bool kUsual>
constexpr int kResident = 2;
#else
template <bool kUsual>
constexpr int kResident = kUsual ? 4 : 3;
#endif

template <attn_dtype kStateDtype, bool kUsual>
__global__ void __launch_bounds__(kThreads, kResident<kUsual>)
    recur_kernel(const ATTN_GRID_CONSTANT RunParams p) {
  if constexpr (kUsual) {
    serve_batch<StateTile<kStateDtype>>(as_usual(p));
  } else {
    serve_batch<StateTile<kStateDtype>>(p);
  }
}

using Instance = void (*)(RunParams);

Instance instance_for(attn_dtype state_dtype, bool usual) {
  if (state_dtype == ATTN_DTYPE_F16) return recur_kernel<ATTN_DTYPE_F16, false>;
  if (state_dtype == ATTN_DTYPE_BF16) {
    return usual ? recur_kernel<ATTN_DTYPE_BF16, true> : recur_kernel<ATTN_DTYPE_BF16, false>;
  }
  return usual ? recur_kernel<ATTN_DTYPE_F32, true> : recur_kernel<ATTN_DTYPE_F32, false>;
}

}  // namespace

void load_portable() {
  for (const attn_dtype dtype : {ATTN_DTYPE_BF16, ATTN_DTYPE_F16, ATTN_DTYPE_F32}) {
    for (const bool usual : {false, true}) gpu::load(instance_for(dtype, usual));
  }
}

void launch_portable(const RunParams& params, void* stream) {
  const Problem& problem = params.problem;
  const dim3 grid(ceil_div(problem.dim_v, kBlockRows), problem.v_heads,
                  clamped(params.num_requests, 1, kMaxGridRequests));
  gpu::launch_dependent(instance_for(problem.state_dtype, is_usual(params)), grid, kThreads, 0,
                        stream, params);
}

}  // namespace attn::recur
