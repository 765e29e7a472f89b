#include "src/core/selection.h"

#include "src/base/error.h"

#include <cstdlib>

namespace attn {
namespace {

const char* role_name(attn_phase role) { return role == ATTN_PHASE_DECODE ? "decode" : "prefill"; }

bool is_set(const char* name) { return name != nullptr && *name != '\0'; }

}  // namespace

std::string Judgement::joined_reasons() const {
  std::string joined;
  for (const std::string& reason : reasons) joined += text(joined.empty() ? "" : "; ", reason);
  return joined;
}

void Selection::add(const Kernel& kernel, bool built, const Reasons& refusals) {
  const Device& device = backend_.device();
  Judgement& judgement = judgements_.emplace_back(Judgement{.kernel = &kernel});
  Reasons& reasons = judgement.reasons;
  if (kernel.device_type != device.type) {
    reasons.push_back(text("it needs a ", device_type_name(kernel.device_type),
                           " device, and the backend is ", device.architecture));
  } else {
    kernel.supports_device(device, reasons);
  }
  judgement.built = built && reasons.empty();
  // A named architecture gets the answer of a build that has everything.
  if (reasons.empty() && !built && backend_.has_device()) {
    reasons.push_back(text("this build has no code of it for ", device.architecture,
                           ": rebuild libattn for that architecture"));
  }
  reasons.insert(reasons.end(), refusals.begin(), refusals.end());
  if (!reasons.empty()) judgement.verdict = ATTN_VERDICT_REJECTED;
}

Selection::Request Selection::request(attn_phase role, const char* name,
                                      const char* variable) const {
  const std::string source = is_set(name) ? text(role_name(role), "_kernel") : variable;
  if (!is_set(name)) name = std::getenv(variable);
  if (!is_set(name)) return {role, source};
  std::string known;
  for (const Judgement& judgement : judgements_) {
    const Kernel* kernel = judgement.kernel;
    if (kernel->phase != role) continue;
    if (std::string_view(name) == kernel->name) return {role, source, kernel};
    known += text(known.empty() ? "" : ", ", kernel->name);
  }
  fail(ATTN_ERROR_INVALID, source, " is \"", name, "\", but the ", role_name(role), " kernels are ",
       known.empty() ? "none" : known);
}

Judgement* Selection::choose(const Request& request, bool required) {
  const auto rank = [&](const Kernel* kernel) {
    return std::pair(request.tuned == kernel->name, kernel->priority);
  };
  Judgement* best = nullptr;
  std::string refusals;
  for (Judgement& judgement : judgements_) {
    const Kernel* kernel = judgement.kernel;
    const bool eligible =
        request.named != nullptr
            ? kernel == request.named
            : kernel->phase == request.role && kernel->device_type == backend_.device().type;
    if (!eligible) continue;
    if (judgement.verdict == ATTN_VERDICT_REJECTED) {
      refusals += text("\n  ", kernel->name, ": ", judgement.joined_reasons());
    } else if (best == nullptr || rank(kernel) > rank(best->kernel)) {
      best = &judgement;
    }
  }

  const bool tuned = best != nullptr && request.tuned == best->kernel->name;
  const std::string namer = request.named != nullptr ? request.source : "the tuning profile";
  if (best != nullptr) {
    best->verdict = ATTN_VERDICT_CHOSEN;
    best->reasons.push_back(request.named != nullptr || tuned
                                ? text(namer, " names it")
                                : "it has the highest priority of those that fit");
  } else if (required) {
    failure_ = request.named != nullptr ? text(request.source, " names a kernel that cannot")
                                        : text("no ", role_name(request.role), " kernel can");
    failure_ += text(" serve this plan on ", backend_.device().architecture, refusals);
  }
  if (request.named != nullptr || tuned) {
    pass_over(request.role, text(namer, " names ", (tuned ? best->kernel : request.named)->name));
  } else if (best != nullptr) {
    pass_over(request.role, text(best->kernel->name, " has a higher priority"));
  }
  return best;
}

void Selection::pass_over(attn_phase role, const std::string& why) {
  for (Judgement& judgement : judgements_) {
    if (judgement.kernel->phase == role && judgement.verdict == ATTN_VERDICT_USABLE) {
      judgement.reasons.push_back(why);
    }
  }
}

void Selection::require_served() const {
  if (!failure_.empty()) fail(ATTN_ERROR_UNSUPPORTED, failure_);
}

std::vector<const Kernel*> Selection::chosen() const {
  std::vector<const Kernel*> kernels;
  for (const Judgement& judgement : judgements_) {
    if (judgement.verdict == ATTN_VERDICT_CHOSEN) kernels.push_back(judgement.kernel);
  }
  return kernels;
}

}  // namespace attn
