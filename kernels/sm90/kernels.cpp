// What the Hopper kernels support, how they want their work cut, and which instance serves a plan.
#include "kernels/sm90/kernels.h"

#include "kernels/schedule/rules.h"
#include "kernels/sm90/decode/shape.h"
#include "kernels/sm90/instance.h"
#include "kernels/sm90/mla/shape.h"
#include "kernels/sm90/prefill/shape.h"
#include "src/base/build.h"
#include "src/base/dtype.h"
#include "src/base/error.h"

namespace attn {
namespace {

using sm90::Instance;

constexpr int32_t kPriority = 100;
constexpr int32_t kSharedMemoryBytes = 227 * 1024;

bool is_16_bit(attn_dtype dtype) { return dtype == ATTN_DTYPE_BF16 || dtype == ATTN_DTYPE_F16; }

void supports_decode(const Device& /*device*/, const Problem& problem, Reasons& reasons) {
  supports_hopper_types(problem, reasons);
  supports_plain_lists(problem, reasons);
  supports_gpu_head_sizes(problem, reasons);
  if (problem.packed()) reasons.emplace_back("row_format is set, and it reads plain rows");
  if (const int32_t dim = greater(problem.dim_qk, problem.dim_v); dim > sm90::kTwinDim) {
    reasons.push_back(text("the head size is ", dim, ", more than ", sm90::kTwinDim));
  }
}

void supports_prefill(const Device& device, const Problem& problem, Reasons& reasons) {
  supports_decode(device, problem, reasons);
  if (problem.sparse()) reasons.emplace_back("top_k is set");
}

void supports_drafts(const Device& device, const Problem& problem, Reasons& reasons) {
  supports_prefill(device, problem, reasons);
  const int32_t dim = sm90::decode::padded_dim(problem);
  const int32_t few = sm90::decode::max_rows(dim);
  const int64_t rows = int64_t{problem.max_query_len} * problem.group.value;
  if (rows <= few || rows > 2 * sm90::prefill::kGroupRows) {
    reasons.push_back(text("max_query_len times a KV head's query heads is ", rows, ", not ",
                           few + 1, " to ", 2 * sm90::prefill::kGroupRows));
  }
  if (dim == 64 || dim == sm90::kTwinDim) reasons.emplace_back("the head size is not 72 to 256");
  if (is_fp8(problem.kv_dtype)) reasons.emplace_back("kv_dtype is FP8");
  if (problem.general_scores()) reasons.emplace_back("it has no soft cap, ALiBi, trees or spans");
  if (sm90::has_small_pages(problem)) reasons.emplace_back("page_size is no multiple of 8");
  if (problem.batch_invariant) reasons.emplace_back("batch_invariant is set");
  if (problem.shared_prefixes) reasons.emplace_back("shared_prefixes is set");
}

void supports_mla(const Device& /*device*/, const Problem& problem, Reasons& reasons) {
  supports_hopper_types(problem, reasons);
  if (problem.dim_v != sm90::mla::dim_v_for(problem.dim_qk)) {
    reasons.push_back(text("the head size is ", problem.dim_qk, "/", problem.dim_v,
                           ", not 576/512, 512/512 or 320/256"));
  } else if (!problem.v_in_k) {
    reasons.emplace_back("v_in_k is not set");
  }
  supports_gpu_row_format(problem, reasons);
  if (problem.packed() && !problem.sparse())
    reasons.emplace_back("row_format is set, which it serves only with top_k or extra_ratio");
  if (problem.general_scores()) reasons.emplace_back("it has no soft cap, ALiBi, trees or spans");
  if (problem.sparse() && (!problem.paged || problem.dim_v != 512))
    reasons.emplace_back("top_k is set, which it serves only over a cache whose V has 512 values");
}

int32_t blocks_per_worker(int32_t padded_dim) { return ceil_div(padded_dim, sm90::kMaxDim); }

// No more SMs than these make decode faster beside prefill. Over FP8, arithmetic may bound it.
int32_t saturating_blocks(const Device& device, const Problem& problem) {
  constexpr int32_t kGigabytesPerSecond = 34;  // Of the nominal rate, for each. Fitted on an H100.
  const int32_t most = device.multiprocessors * 15 / 16;
  if (is_fp8(problem.kv_dtype) || device.gigabytes_per_second == 0) return most;
  return lesser(device.gigabytes_per_second / kGigabytesPerSecond, most);
}

Tiling decode_tiling(const Device& device, const Problem& problem) {
  constexpr float kBytesPerNanosecond = 46;  // For one SM. Fitted to mixed batches on an H200.
  const int32_t dim = sm90::decode::padded_dim(problem);
  const int32_t blocks = blocks_per_worker(dim);
  const int32_t key_bytes =
      (problem.dim_qk + problem.dim_v) * dtype_bytes(problem.kv_dtype) / blocks;
  const int32_t rows = sm90::decode::max_rows(dim);
  return {.rows = rows,
          .keys = 32,
          .workers = greater(device.multiprocessors / blocks, 1),
          .max_query_len = greater(rows / problem.group.value, 1),
          .key_nanoseconds = static_cast<float>(key_bytes) / kBytesPerNanosecond,
          .saturating_workers = saturating_blocks(device, problem) / blocks};
}

Tiling drafts_tiling(const Device& device, const Problem& problem) {
  const auto [groups, keys] = sm90::prefill::tile_shape(
      sm90::decode::padded_dim(problem), sm90::prefill::drafts_variant_for(problem), false, false);
  return {.rows = groups * sm90::prefill::kGroupRows,
          .keys = keys,
          .workers = device.multiprocessors,
          .max_query_len = problem.max_query_len};
}

Tiling prefill_tiling(const Device& device, const Problem& problem) {
  const int32_t dim = sm90::prefill::padded_dim(problem);
  const bool fp8_scores = sm90::prefill::has_fp8_scores(problem);
  const sm90::prefill::Variant variant = sm90::prefill::variant_for(problem);
  const auto [groups, keys] =
      sm90::prefill::tile_shape(dim, variant, is_fp8(problem.kv_dtype) && !fp8_scores, fp8_scores);
  return {
      .rows = groups * sm90::prefill::kGroupRows,
      .keys = keys,
      .workers = greater(device.multiprocessors / blocks_per_worker(dim), 1),
      .key_nanoseconds = greater(3 + static_cast<float>(lesser(dim, sm90::kMaxDim)) / 14, 10.0F),
      .pair_percent = sm90::prefill::can_pair(problem.kv_dtype, dim, variant) ? 3 : 0,
      .prefill_work_cost = dim <= 80 ? 256 : Tiling().prefill_work_cost};
}

Tiling mla_tiling(const Device& device, const Problem& problem) {
  const int32_t blocks = sm90::mla::blocks_per_worker(problem);
  return {.rows = blocks * sm90::mla::kBlockRows,
          .keys = sm90::mla::kKeys,
          .workers = greater(device.multiprocessors / blocks, 1),
          .max_query_len = INT32_MAX};
}

#if ATTN_WITH_SM90

// Serves a run with kFew's instance if kIsFew says so, and otherwise with kUsual's.
template <Instance (*kUsual)(), Instance (*kFew)(), bool (*kIsFew)(const RunParams&)>
Instance either() {
  return {
      [] { kUsual().load(), kFew().load(); },
      [](const RunParams& p, void* stream) { (kIsFew(p) ? kFew : kUsual)().launch(p, stream); }};
}

template <attn_dtype kKvType>
Instance decode_instance(const Problem& problem) {
  using sm90::decode::instance;
  const int32_t dim = sm90::decode::padded_dim(problem);
  if (dim == 64) return instance<kKvType, 64>();
  if (dim == 512) return instance<kKvType, 512>();
  if constexpr (!is_fp8(kKvType)) {
    if (dim == 192) return instance<kKvType, 192>();
  }
  return dim == 128 ? instance<kKvType, 128>() : instance<kKvType, 256>();
}

Instance choose_decode(const Problem& problem) {
  if (problem.kv_dtype == ATTN_DTYPE_BF16) return decode_instance<ATTN_DTYPE_BF16>(problem);
  if (problem.kv_dtype == ATTN_DTYPE_F16) return decode_instance<ATTN_DTYPE_F16>(problem);
  return decode_instance<ATTN_DTYPE_E4M3>(problem);
}

template <int kDim>
bool fits_decode(const RunParams& p) {
  return p.num_tokens <= sm90::decode::max_rows(kDim) / p.problem.group.value;
}

// For a call with few tokens, the decode kernel starts sooner.
template <attn_dtype kType, int kDim>
Instance drafts_of_size(const Problem& problem) {
  using enum sm90::prefill::Variant;
  constexpr auto kDecode = sm90::decode::instance<kType, kDim>;
  return sm90::prefill::drafts_variant_for(problem) == kDrafts
             ? either<sm90::drafts::instance<kType, kDim, kDrafts>, kDecode, fits_decode<kDim>>()
             : either<sm90::drafts::instance<kType, kDim, kTallDrafts>, kDecode,
                      fits_decode<kDim>>();
}

template <attn_dtype kType>
Instance drafts_instance(const Problem& problem) {
  const int32_t dim = sm90::decode::padded_dim(problem);
  if (dim == 192) return drafts_of_size<kType, 192>(problem);
  return dim == 128 ? drafts_of_size<kType, 128>(problem) : drafts_of_size<kType, 256>(problem);
}

Instance choose_drafts(const Problem& problem) {
  return problem.kv_dtype == ATTN_DTYPE_BF16 ? drafts_instance<ATTN_DTYPE_BF16>(problem)
                                             : drafts_instance<ATTN_DTYPE_F16>(problem);
}

// The instance for the plan's padded size, which must be one of kDims.
template <attn_dtype kQkType, attn_dtype kKvType, sm90::prefill::Variant kVariant, int... kDims>
Instance prefill_instance(const Problem& problem) {
  const int32_t dim = sm90::prefill::padded_dim(problem);
  Instance found{};
  ((found = dim == kDims ? sm90::prefill::instance<kQkType, kKvType, kDims, kVariant>() : found),
   ...);
  return found;
}

template <attn_dtype kType>
Instance prefill_16_bit(const Problem& problem) {
  using enum sm90::prefill::Variant;
  switch (sm90::prefill::variant_for(problem)) {
    case kPlain:
      return prefill_instance<kType, kType, kPlain, 64, 80, 96, 128, 192, 256, 512>(problem);
    case kShort:
      return prefill_instance<kType, kType, kShort, 64, 128, 192>(problem);
    case kSmallPages:
      return prefill_instance<kType, kType, kSmallPages, 64, 128, 192, 256>(problem);
    case kCapped:
      return prefill_instance<kType, kType, kCapped, 128, 256>(problem);
    default:
      return prefill_instance<kType, kType, kGeneral, 64, 128, 256, 512>(problem);
  }
}

Instance choose_prefill(const Problem& problem) {
  using enum sm90::prefill::Variant;
  constexpr attn_dtype kFp8 = ATTN_DTYPE_E4M3;
  if (problem.kv_dtype == ATTN_DTYPE_BF16) return prefill_16_bit<ATTN_DTYPE_BF16>(problem);
  if (problem.kv_dtype == ATTN_DTYPE_F16) return prefill_16_bit<ATTN_DTYPE_F16>(problem);
  if (sm90::prefill::has_fp8_scores(problem)) {
    return prefill_instance<kFp8, kFp8, kPlain, 64, 128, 256>(problem);
  }
  return sm90::prefill::variant_for(problem) == kPlain
             ? prefill_instance<ATTN_DTYPE_F16, kFp8, kPlain, 64, 128, 256>(problem)
             : prefill_instance<ATTN_DTYPE_F16, kFp8, kGeneral, 64, 128, 256, 512>(problem);
}

template <attn_dtype kType>
Instance mla_instance(const Problem& problem) {
  using sm90::mla::instance;
  using enum sm90::mla::Variant;
  if (problem.sparse())
    return problem.dim_qk == 512 ? instance<kType, 512, kSparse>()
                                 : instance<kType, 576, kSparse>();
  if (problem.dim_qk == 320) return instance<kType, 320, kSmallPages>();
  if (problem.dim_qk == 512) return instance<kType, 512, kSmallPages>();
  return sm90::has_small_pages(problem) ? instance<kType, 576, kSmallPages>()
                                        : instance<kType, 576, kPlain>();
}

// Whether there are SMs enough for four blocks in place of each.
bool leaves_most_sms_idle(const RunParams& p) {
  return 4 * most_decode_teams(p.problem, p.workspace, p.num_tokens) <= p.workspace.teams;
}

// The narrowest instance that holds all rows of any item. All give a row the same bits.
template <int kDim, sm90::mla::Variant kVariant>
Instance narrowest_mla_fp8(const Problem& problem) {
  using sm90::mla_fp8::instance;
  const int rows = sm90::mla::most_rows(problem);
  if (rows <= 16) return instance<kDim, kVariant, 16>();
  if (rows <= 32) return instance<kDim, kVariant, 32>();
  return either<instance<kDim, kVariant, 64>, instance<kDim, kVariant, 16>, leaves_most_sms_idle>();
}

Instance mla_fp8_instance(const Problem& problem) {
  using sm90::mla_fp8::instance;
  using enum sm90::mla::Variant;
  if (problem.row_format == ATTN_ROW_PACKED_584) return narrowest_mla_fp8<512, kPacked584>(problem);
  if (problem.dim_qk == 320) return instance<320, kPlain, 64>();
  if (problem.dim_qk == 512) {
    if (problem.packed()) return instance<512, kPacked656, 64>();
    return problem.sparse() ? instance<512, kSparse, 64>() : instance<512, kPlain, 64>();
  }
  if (problem.packed()) return narrowest_mla_fp8<576, kPacked656>(problem);
  return problem.sparse() ? instance<576, kSparse, 64>() : narrowest_mla_fp8<576, kPlain>(problem);
}

Instance choose_mla(const Problem& problem) {
  if (is_fp8(problem.kv_dtype)) return mla_fp8_instance(problem);
  return problem.kv_dtype == ATTN_DTYPE_BF16 ? mla_instance<ATTN_DTYPE_BF16>(problem)
                                             : mla_instance<ATTN_DTYPE_F16>(problem);
}

template <Instance (*kChoose)(const Problem&)>
const KernelCode* code_of(const Device& /*device*/) {
  static constexpr KernelCode kCode{
      [](const Device&, const Problem& problem) { kChoose(problem).load(); },
      [](const Device&, const RunParams& p, void* stream) {
        kChoose(p.problem).launch(p, stream);
      }};
  return &kCode;
}

constexpr auto kDecodeCode = code_of<choose_decode>;
constexpr auto kDraftsCode = code_of<choose_drafts>;
constexpr auto kPrefillCode = code_of<choose_prefill>;
constexpr auto kMlaCode = code_of<choose_mla>;

#else

const KernelCode* no_code(const Device& /*device*/) { return nullptr; }

constexpr auto kDecodeCode = no_code;
constexpr auto kDraftsCode = no_code;
constexpr auto kPrefillCode = no_code;
constexpr auto kMlaCode = no_code;

#endif

}  // namespace

void supports_hopper(const Device& device, Reasons& reasons) {
  if (device.arch != 90) {
    reasons.push_back(text("the architecture is ", device.architecture, ", not sm_90"));
  } else if (device.shared_memory_bytes < kSharedMemoryBytes) {
    reasons.push_back(text("shared_memory_bytes is ", device.shared_memory_bytes, ", and it needs ",
                           kSharedMemoryBytes));
  }
}

void supports_hopper_types(const Problem& problem, Reasons& reasons) {
  for (const auto& [field, dtype] :
       {std::pair{"q_dtype", problem.q_dtype}, {"kv_dtype", problem.kv_dtype}}) {
    if (is_16_bit(dtype) || dtype == ATTN_DTYPE_E4M3) continue;
    reasons.push_back(text(field, " is ", dtype_name(dtype), ", not bf16, f16 or e4m3"));
  }
  if (is_16_bit(problem.kv_dtype) && problem.q_dtype != problem.kv_dtype) {
    reasons.push_back(text("q_dtype is ", dtype_name(problem.q_dtype),
                           ", and over a 16-bit cache it must be the cache's ",
                           dtype_name(problem.kv_dtype)));
  }
  if (problem.out_dtype == ATTN_DTYPE_E4M3FNUZ) {
    reasons.emplace_back("out_dtype is e4m3fnuz, and its FP8 is e4m3");
  }
}

void supports_plain_lists(const Problem& problem, Reasons& reasons) {
  if (problem.index_lens) reasons.emplace_back("it takes no index_lens");
  if (problem.indices_are_slots) reasons.emplace_back("it takes no lists of slots");
  if (problem.has_extra) reasons.emplace_back("it takes no extra cache");
}

const AttentionKernel kSm90Decode{
    {"sm90_decode", ATTN_PHASE_DECODE, ATTN_DEVICE_CUDA, kPriority, supports_hopper},
    supports_decode,
    decode_tiling,
    kDecodeCode};
const AttentionKernel kSm90Drafts{
    {"sm90_drafts", ATTN_PHASE_DECODE, ATTN_DEVICE_CUDA, kPriority + 1, supports_hopper},
    supports_drafts,
    drafts_tiling,
    kDraftsCode};
const AttentionKernel kSm90Prefill{
    {"sm90_prefill", ATTN_PHASE_PREFILL, ATTN_DEVICE_CUDA, kPriority, supports_hopper},
    supports_prefill,
    prefill_tiling,
    kPrefillCode};
const AttentionKernel kSm90MlaDecode{
    {"sm90_mla_decode", ATTN_PHASE_DECODE, ATTN_DEVICE_CUDA, kPriority + 1, supports_hopper},
    supports_mla,
    mla_tiling,
    kMlaCode};

}  // namespace attn
