// Takes a state through its prepared chunks. A wave keeps 16 of its rows in registers, as the sums
// of its products, and is bound by the latency of one chunk's chain of them.
#pragma once

#include "kernels/common/dependent_launch.h"
#include "kernels/portable/config.h"
#include "kernels/portable/recur/block.h"
#include "kernels/portable/recur/chunks/chunk.h"
#include "kernels/recur/convolution.h"

namespace attn::recur {

template <class Wave>
class Advancer {
 public:
  static constexpr int kThreads = kAdvanceWaves * Wave::kLanes;

  ATTN_DEVICE Advancer(const RunParams& p, const Request& request, int32_t head, int32_t first_row)
      : p_(p),
        request_(request),
        head_(head),
        first_row_(first_row + thread() / Wave::kLanes * kFragment),
        count_(ceil_div(request.tokens, kChunkTokens)),
        chunks_(reinterpret_cast<const Chunk*>(chunk_at(p, request, head, 0))) {}

  ATTN_DEVICE void run() {
    __syncthreads();  // All are done with the last request's stages.
    for (int n = 0; n < kAdvanceStages - 1; ++n) fetch(n, n);
    load_state();
    ATTN_ROLLED
    for (int n = 0, stage = 0; n < count_;
         ++n, stage = stage + 1 == kAdvanceStages ? 0 : stage + 1) {
      Wave::template wait_for_copies<kAdvanceStages - 2>();
      __syncthreads();  // This chunk is whole, and all are done with the one before.
      fetch(n + kAdvanceStages - 1, (stage == 0 ? kAdvanceStages : stage) - 1);
      take_chunk(stage * kChunkBytes, n * kChunkTokens);
    }
    for_each_pair([&](char* stored, float* values, int r) {
      const float real[2] = {values[0] * unit_[r], values[1] * unit_[r]};
      store_floats(stored, p_.problem.state_dtype, real);
    });
  }

 private:
  static constexpr int kFragment = portable::kFragment;
  static constexpr int kFragments = kChunkDim / kFragment;
  static constexpr int kRows = Wave::kLaneRows;
  using Fragment = float[kRows][4];  // Its rows are the state's.

  ATTN_DEVICE static int thread() { return static_cast<int>(Wave::thread()); }

  ATTN_DEVICE void fetch(int n, int stage) const {
    ATTN_UNROLLED
    for (int first = 0; first < kChunkBytes; first += kThreads * portable::kChunkBytes) {
      const int byte = first + thread() * portable::kChunkBytes;
      if (n >= count_ || byte >= kChunkBytes) continue;
      const uint32_t offset = stage * kChunkBytes + byte;
      Wave::finish_copy(offset,
                        Wave::start_copy(offset, portable::address_of(chunks_ + n) + byte, true));
    }
    Wave::commit_copies();
  }

  // Calls visit(place in the slot, values, r) for each two neighbouring values of the lane's row r.
  template <class Visitor>
  ATTN_DEVICE void for_each_pair(const Visitor& visit) {
    char* const matrix = p_.state.recurrent.at(request_.slot, head_);
    ATTN_UNROLLED
    for (int i = 0; i < kFragments * kRows * 2; ++i) {
      const int fragment = i / 2 / kRows;
      const int r = i / 2 % kRows;
      const int index =
          (first_row_ + Wave::row(r)) * kChunkDim + fragment * kFragment + Wave::column(i % 2 * 2);
      visit(matrix + index * float_bytes(p_.problem.state_dtype), &state_[fragment][r][i % 2 * 2],
            r);
    }
  }

  // How much the request can add to the length of a row. A token moves it towards v along its key,
  // which adds at most beta |v| to the length, and at most beta v^2 to its square.
  ATTN_DEVICE float most_growth() const {
    float linear = 0;
    float squares = 0;
    ATTN_ROLLED
    for (int n = thread() % kLanes; n < count_; n += kLanes) {
      const float step = chunks_[n].beta_sum * chunks_[n].largest_v;
      linear += step;
      squares += step * chunks_[n].largest_v;
    }
    constexpr float kLeastSquares = 1e-30F;  // Below it they may have underflowed.
    return fminf(sum_over_lanes<kLanes>(linear),
                 sqrtf(sum_over_lanes<kLanes>(squares) + kLeastSquares));
  }

  // Each row is kept in a unit of its own, a power of two that keeps it within fp16's range.
  ATTN_DEVICE void load_state() {
    constexpr float kLongest = 4096;  // Leaves room for the sums of a chunk.
    constexpr uint32_t kExponent = 0xFFU << 23;
    float largest[kRows] = {};
    for_each_pair([&](char* stored, float* values, int r) {
      Stored<2> pair;
      if (!request_.is_new) pair.load(stored, p_.problem.state_dtype);
      float real[2];
      pair.widen(p_.problem.state_dtype, real);
      values[0] = real[0], values[1] = real[1];
      largest[r] = fmaxf(largest[r], fmaxf(fabsf(real[0]), fabsf(real[1])));
    });
    const float growth = most_growth();
    for (int r = 0; r < kRows; ++r) {
      const float value =
          portable::across_row<Wave>(largest[r], [](float a, float b) { return fmaxf(a, b); });
      const float length = value * sqrtf(kChunkDim) + growth;
      unit_[r] =
          float_from_bits(bits_of(clamped(length / kLongest, 0x1p-120F, 0x1p120F)) & kExponent);
      per_unit_[r] = 1 / unit_[r];
    }
    for_each_pair([&](char* /*stored*/, float* values, int r) {
      values[0] *= per_unit_[r], values[1] *= per_unit_[r];
    });
  }

  // Calls visit(r, c, token) for each of a lane's values in a fragment whose columns are tokens.
  template <class Visitor>
  ATTN_DEVICE static void for_each_value(const Visitor& visit) {
    ATTN_UNROLLED
    for (int i = 0; i < 4 * kRows; ++i) visit(i / 4, i % 4, Wave::column(i % 4));
  }

  // `base` is where it lies in shared memory, and `first` its first token.
  ATTN_DEVICE void take_chunk(uint32_t base, int32_t first) {
    const Chunk& chunk = *reinterpret_cast<const Chunk*>(Wave::shared() + base);
    const auto tile = [base](size_t offset) {
      return HeadTile{base + static_cast<uint32_t>(offset)};
    };
    const PairTile pairs{base + static_cast<uint32_t>(offsetof(Chunk, pairs))};
    Fragment known[2] = {};  // Two sums halve the chain.
    Fragment out = {};
    ATTN_UNROLLED
    for (int i = 0; i < kFragments; ++i) {
      const auto rows = Wave::narrow(state_[i]);
      Wave::multiply(known[i % 2], rows, Wave::load_keys(tile(offsetof(Chunk, decayed_k)), i));
      Wave::multiply(out, rows, Wave::load_keys(tile(offsetof(Chunk, decayed_q)), i));
      for_each_value([&](int r, int c, int column) {
        state_[i][r][c] *= chunk.decay[i * kFragment + column];
      });
    }

    Fragment lacking;
    const bool is_bf16 = p_.problem.dtype == ATTN_DTYPE_BF16;
    for_each_value([&](int r, int c, int token) {
      const int row = first_row_ + Wave::row(r);
      const auto code = load_as<uint16_t>(chunk.v + HeadTile{}.at(token, row / 8) + row % 8 * 2);
      const float beta = chunk.beta[token];
      const float v = is_bf16 ? bf16_to_float(code) : f16_to_float(code);
      lacking[r][c] = beta * v * per_unit_[r] - beta * (known[0][r][c] + known[1][r][c]);
    });
    const bool has_nan = chunk.has_nan != 0;
    int spoilt[kRows] = {};
    if (has_nan) {
      find_spoilt(lacking, spoilt);
      replace_spoilt(lacking, spoilt, 0);
    }
    Fragment writes = {};
    Wave::multiply(writes, Wave::narrow(lacking), Wave::load_keys(pairs, 0));
    if (has_nan) replace_spoilt(writes, spoilt, 0);
    Wave::multiply(out, Wave::narrow(writes), Wave::load_keys(pairs, 1));
    if (has_nan) {
      replace_spoilt(writes, spoilt, NAN);
      replace_spoilt(out, spoilt, NAN);
    }
    const auto rows = Wave::narrow(writes);
    ATTN_UNROLLED
    for (int i = 0; i < kFragments; ++i)
      Wave::multiply(state_[i], rows, Wave::load_values(tile(offsetof(Chunk, lasting_k)), i));

    for_each_value([&](int r, int c, int token) {
      if (first + token >= request_.tokens) return;
      const float value = out[r][c] * p_.problem.scale * unit_[r];
      store_as(p_.out.at(request_.begin + first + token, head_) + 2 * (first_row_ + Wave::row(r)),
               is_bf16 ? float_to_bf16(value) : float_to_f16(value));
    });
  }

  // The first token of each row that is not finite. In a product it would reach earlier ones too.
  ATTN_DEVICE static void find_spoilt(const Fragment& x, int (&spoilt)[kRows]) {
    float first[kRows];
    for (float& token : first) token = kChunkTokens;
    for_each_value([&](int r, int c, int token) {
      if (x[r][c] * 0 != 0) first[r] = fminf(first[r], static_cast<float>(token));
    });
    for (int r = 0; r < kRows; ++r) {
      spoilt[r] = static_cast<int>(
          portable::across_row<Wave>(first[r], [](float a, float b) { return fminf(a, b); }));
    }
  }

  ATTN_DEVICE static void replace_spoilt(Fragment& x, const int (&spoilt)[kRows], float value) {
    for_each_value(
        [&](int r, int c, int token) { x[r][c] = token >= spoilt[r] ? value : x[r][c]; });
  }

  const RunParams& p_;
  const Request& request_;
  int32_t head_;
  int32_t first_row_;  // Of this wave.
  int32_t count_;
  const Chunk* chunks_;
  Fragment state_[kFragments];
  float unit_[kRows];
  float per_unit_[kRows];
};

// The kernel before has read the old conv rows. A key head's first value head stores its new ones.
ATTN_DEVICE void store_conv_rows(const RunParams& p, const Request& request, int32_t head,
                                 int32_t channel) {
  ATTN_ROLLED
  for (int input = p.problem.group.remainder(head) == 0 ? 0 : 2; input < 3; ++input) {
    const int32_t own = input == 2 ? head : p.problem.group.quotient(head);
    const Channels channels = channels_of(p, request, static_cast<Input>(input), own, channel);
    Convolution<1> convolution;
    convolution.start_at(p, channels, request.tokens);
    convolution.store(p, p.state, request.conv_slot, channels);
  }
}

// Blocks take rows of a state along x, value heads along y, and long requests along z.
template <class Wave>
__global__ void __launch_bounds__(Advancer<Wave>::kThreads)
    advance_chunks_kernel(const ATTN_GRID_CONSTANT RunParams p) {
  const Header header = *p.workspace.header;
  const int32_t served = served_requests(p, header);
  const auto head = static_cast<int32_t>(blockIdx.y);
  const auto first_row = static_cast<int32_t>(blockIdx.x) * kAdvanceRows;
  const auto thread = static_cast<int32_t>(threadIdx.x);
  wait_for_prior_kernel();
  allow_next_kernel();
  ATTN_ROLLED
  for (auto i = static_cast<int32_t>(blockIdx.z); served > 0 && i < header.long_requests;
       i += static_cast<int32_t>(gridDim.z)) {
    const int32_t r = p.workspace.long_requests[i];
    const Request request = read_request(p, r, r < served ? p.workspace.entries[r] : Entry{});
    if (!is_chunked(p, request)) continue;
    if (p.problem.convolves && thread < kAdvanceRows)
      store_conv_rows(p, request, head, first_row + thread);
    Advancer<Wave>(p, request, head, first_row).run();
  }
}

}  // namespace attn::recur
