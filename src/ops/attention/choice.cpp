#include "src/ops/attention/choice.h"

#include "kernels/schedule/rules.h"
#include "src/ops/attention/descriptor.h"
#include "src/ops/attention/registry.h"

namespace attn {

AttentionChoice::AttentionChoice(const Backend& backend, const attn_plan_desc& given)
    : desc_(resolved(given, backend.device())),
      problem_(make_problem(desc_)),
      selection_(backend, attention_kernels(), problem_) {
  auto decode = selection_.request(ATTN_PHASE_DECODE, desc_.decode_kernel, "ATTN_DECODE_KERNEL");
  auto prefill =
      selection_.request(ATTN_PHASE_PREFILL, desc_.prefill_kernel, "ATTN_PREFILL_KERNEL");
  const Tuning* tuning = backend.profile().find(desc_);
  if (tuning != nullptr) {
    decode.tuned = tuning->decode_kernel;
    prefill.tuned = tuning->prefill_kernel;
  }
  const auto tiling_of = [&](const Judgement& chosen) {
    return static_cast<const AttentionKernel*>(chosen.kernel)->tiling(backend.device(), problem_);
  };

  Judgement* decoder = selection_.choose(decode, true);
  if (decoder != nullptr) {
    decode_tiling_ = tiling_of(*decoder);
    // A profile's settings are for the kernel that it names.
    apply_splits(*decoder, decode.tuned == decoder->kernel->name ? tuning : nullptr);
    desc_.decode_kernel = decoder->kernel->name;
  }
  const Judgement* prefiller = choose_prefill(prefill, decoder);
  if (prefiller != nullptr) prefill_tiling_ = tiling_of(*prefiller);
  desc_.prefill_kernel = prefiller != nullptr ? prefiller->kernel->name : nullptr;
}

// Fewer workers and coarser splits suit every kernel.
void AttentionChoice::apply_splits(Judgement& decoder, const Tuning* tuning) {
  const Tiling own = decode_tiling_;
  const auto setting = [&](int32_t given, int32_t Tuning::* field) {
    return given == 0 && tuning != nullptr ? tuning->*field : given;
  };
  const auto source = [](int32_t given, const char* field) {
    return given != 0 ? field : "the tuning profile";
  };
  const int32_t workers = setting(desc_.decode_workers, &Tuning::decode_workers);
  if (workers > 0 && workers < own.workers) {
    decode_tiling_.workers = workers;
    decoder.reasons.push_back(text(source(desc_.decode_workers, "decode_workers"), " gives it ",
                                   workers, " of its ", own.workers, " workers"));
  }
  const int32_t keys = setting(desc_.split_keys, &Tuning::split_keys);
  if (keys > own.keys) {
    decode_tiling_.keys = round_up(keys, own.keys);
    decoder.reasons.push_back(text(source(desc_.split_keys, "split_keys"),
                                   " splits its work every ", decode_tiling_.keys, " keys, not ",
                                   own.keys));
  }
  desc_.decode_workers = decode_tiling_.workers;
  desc_.split_keys = decode_tiling_.keys;
}

const Judgement* AttentionChoice::choose_prefill(const Selection::Request& request,
                                                 const Judgement* decoder) {
  const auto none = [&](const std::string& why) {
    selection_.pass_over(ATTN_PHASE_PREFILL, why);
    return nullptr;
  };
  if (decoder == nullptr) return none("the plan has no decode kernel");
  if (problem_.sparse()) {
    // Its decode kernel takes queries of any length, so it can do without.
    if (is_sparse_prompt(problem_, problem_.max_query_len))
      return selection_.choose(request, false);
    return none(text("none is needed: max_query_len is ", problem_.max_query_len, ", and ",
                     decoder->kernel->name, " is faster on so few tokens"));
  }
  const int32_t longest = decode_tiling_.max_query_len;
  if (problem_.max_query_len > longest) return selection_.choose(request, true);
  // Prefixes are a hint, which a plan with no prefill kernel ignores.
  if (problem_.shared_prefixes && !problem_.batch_invariant) {
    return selection_.choose(request, request.named != nullptr);
  }
  return none(text("none is needed: max_query_len is ", problem_.max_query_len, ", and ",
                   decoder->kernel->name, " takes up to ", longest));
}

}  // namespace attn
