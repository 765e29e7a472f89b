// Merges each list's partial rows into the output, in the order of the list. It is bound by reading
// them from memory. A warp takes the same 32 chunks of each of a list's pairs.
#include "kernels/common/blend.h"
#include "kernels/common/fault.h"
#include "kernels/common/warmer.h"
#include "kernels/sm90/block_prefill/round.h"
#include "kernels/sm90/common/rows.h"
#include "src/base/cuda/runtime.h"

namespace attn::sm90::block_prefill {
namespace {

constexpr int kWarps = 8;
constexpr int kResident = 2;  // Blocks on an SM.
constexpr int kBatch = 8;     // Pairs in flight at a time.
constexpr int kRowChunks = 4 * kQuarterBytes / kChunk;
constexpr int kLineChunks = kLine / kChunk;

class Task {
 public:
  // Lanes past the last chunk repeat it.
  ATTN_DEVICE Task(const RunParams& p, const Round& round, const Segment& segment, int list,
                   int first_chunk)
      : p_(p),
        round_(round),
        segment_(segment),
        list_(list),
        chunk_(lesser(first_chunk + lane_id(), group() * kRowChunks - 1)),
        is_real_(chunk_ == first_chunk + lane_id()),
        quarter_(p.problem.group.quotient(chunk_ / 4)),
        head_(chunk_ / 4 - quarter_ * group()) {}

  ATTN_DEVICE void run() {
#pragma unroll 1
    for (int first = 0; first < p_.problem.top_k; first += kLanes) {
      const int32_t block = segment_.entry(p_, list_, first + lane_id());
      if (block < -1 && !segment_.blocks.empty())
        report_fault(p_.status, ATTN_FAULT_BLOCK,
                     p_.workspace.prefill_items[segment_.item].request);
      uint32_t present = __ballot_sync(kAllLanes, segment_.blocks.contains(block));
#pragma unroll 1
      for (int entry = first; present != 0; entry += kBatch, present >>= kBatch)
        add_batch(((list_ << round_.list_bits) + entry) * group(), present);
    }
    if (is_real_) store();
  }

 private:
  ATTN_DEVICE int group() const { return p_.problem.group.value; }

  // Of the pairs from the one with that partial row on. `present` has a bit for each.
  ATTN_DEVICE void add_batch(uint32_t first_row, uint32_t present) {
    const auto chunk_of = [&](int i) {
      return round_.values + ((first_row + i * group()) * kRowChunks + chunk_) * kChunk;
    };
    RowWeight weights[kBatch];
    uint4 values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      weights[i] = {-INFINITY, 0};
      if ((present >> i & 1) == 0) continue;
      weights[i] = round_.weights[first_row + i * group() + head_];
      values[i] = __ldcs(reinterpret_cast<const uint4*>(chunk_of(i)));
    }
    float top = halves_[0].max2;
    for (const RowWeight& weight : weights) top = fmaxf(top, weight.lse2);
    for (Blend& half : halves_) half.rebase(top);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (weights[i].lse2 == -INFINITY) continue;  // Its values may be anything.
      const float weight = weight_of(weights[i].lse2 - top);
      halves_[0].sum += weight;
      halves_[0].add(weight * weights[i].unit, floats(values[i].x, values[i].y));
      halves_[1].add(weight * weights[i].unit, floats(values[i].z, values[i].w));
    }
    // This saves writing them to memory. The lanes that have read a line take a pair each.
    static_assert(kBatch == kLineChunks);
    __syncwarp();
    const int own = lane_id() % kLineChunks;
    if (is_real_ && (present >> own & 1) != 0) discard_line(chunk_of(own) - own * kChunk);
  }

  ATTN_DEVICE static Float4 floats(uint32_t first, uint32_t second) {
    return {f16_to_float(first & 0xFFFF), f16_to_float(first >> 16), f16_to_float(second & 0xFFFF),
            f16_to_float(second >> 16)};
  }

  // A chunk has two neighbouring values from each eight of its quarter.
  ATTN_DEVICE void store() const {
    const QueryRow query{segment_.token_of(list_), segment_.head * group() + head_};
    const RowTarget target = output_target(p_, query);
    const RowEnd end =
        end_row(halves_[0].max2, halves_[0].sum, sink_log2(p_.out.sinks, query.head));
    const int column = quarter_ * kDim / 4 + chunk_ % 4 * 2;
    if (column == 0) target.store_lse(end.lse2);
    const float factor =
        end.factor * __fdividef(p_.kv.v_scale[segment_.head], p_.out.scale[query.head]);
    for (int h = 0; h < 2; ++h) {
      const Float4 four = halves_[h].scaled(factor);
      float twos[2][2] = {{four.x, four.y}, {four.z, four.w}};
      for (int i = 0; i < 2; ++i)
        store_output(target.values, target.dtype, column + 16 * h + 8 * i, twos[i]);
    }
  }

  const RunParams& p_;
  const Round& round_;
  Segment segment_;
  int list_;
  int chunk_;
  bool is_real_;
  int quarter_;
  int head_;  // In its group.
  Blend halves_[2];
};

// A list has `list_tasks`.
__global__ void __launch_bounds__(kWarps* kLanes, kResident)
    merge_kernel(const __grid_constant__ RunParams p, const __grid_constant__ Round round,
                 const Divisor list_tasks) {
  __shared__ ParameterWarmer<kWarps> warmer;
  warmer.warm(p);
  wait_for_prior_kernel();
  allow_next_kernel();
  const Range own = round.segments[lesser(lane_id(), kSegments - 1)].lists;
  const int lists = __reduce_max_sync(kAllLanes, own.end);
#pragma unroll 1
  for (int task = static_cast<int>(blockIdx.x) * kWarps + warp_id();
       task < lists * list_tasks.value; task += static_cast<int>(gridDim.x) * kWarps) {
    const int list = list_tasks.quotient(task);
    const uint32_t holders = __ballot_sync(kAllLanes, own.contains(list));
    if (holders == 0) continue;
    Task(p, round, round.segments[__ffs(holders) - 1], list, list_tasks.remainder(task) * kLanes)
        .run();
  }
}

}  // namespace

void load_merge() { cuda::load(merge_kernel); }

void launch_merge(const RunParams& p, const Round& round, void* stream) {
  const Divisor list_tasks(ceil_div(p.problem.group.value * kRowChunks, kLanes));
  cuda::launch_dependent(merge_kernel, kResident * p.workspace.prefill.workers, kWarps * kLanes, 0,
                         stream, p, round, list_tasks);
}

}  // namespace attn::sm90::block_prefill
