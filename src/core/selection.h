// Chooses one of an operation's kernels for each role, and says why.
#pragma once

#include "src/core/backend.h"

#include <span>
#include <string_view>

namespace attn {

struct Judgement {
  const Kernel* kernel = nullptr;
  attn_verdict verdict = ATTN_VERDICT_USABLE;
  bool built = false;  // Whether this build has its code for the device.
  Reasons reasons;

  std::string joined_reasons() const;
};

class Selection {
 public:
  // The wishes for one role.
  struct Request {
    attn_phase role;
    std::string source;      // The field or the variable that names the kernel.
    const Kernel* named;     // Optional. No other is tried.
    std::string_view tuned;  // Optional. It outranks the others.
  };

  // Judges whether each row of an operation's registry runs on the device, and serves the problem
  // if one is given. A row has `is_built`, and a `supports` that may take the device too.
  template <class Row, class... Problem>
  Selection(const Backend& backend, std::span<const Row* const> registry, const Problem&... problem)
      : backend_(backend) {
    const Device& device = backend.device();
    for (const Row* row : registry) {
      const bool is_its_type = row->device_type == device.type;
      add(*row, is_its_type && row->is_built(device),
          is_its_type ? refusals(*row, problem...) : Reasons());
    }
  }

  // For the kernel that `name`, or else the environment, names. An unknown name throws.
  Request request(attn_phase role, const char* name, const char* variable) const;

  // NULL if none fits.
  Judgement* choose(const Request& request, bool required);

  // Says why the usable kernels of a role are not chosen.
  void pass_over(attn_phase role, const std::string& why);

  // Throws, with every reason, if a required role has no kernel.
  void require_served() const;

  // Both in the order in which they were added.
  const std::vector<Judgement>& judgements() const { return judgements_; }
  std::vector<const Kernel*> chosen() const;

 private:
  static Reasons refusals(const Kernel& /*kernel*/) { return {}; }

  template <class Row, class Problem>
  Reasons refusals(const Row& row, const Problem& problem) const {
    Reasons reasons;
    if constexpr (requires { row.supports(problem, reasons); }) {
      row.supports(problem, reasons);
    } else {
      row.supports(backend_.device(), problem, reasons);
    }
    return reasons;
  }

  // `refusals` say why the kernel cannot serve the plan. Those that concern the device are added.
  void add(const Kernel& kernel, bool built, const Reasons& refusals);

  const Backend& backend_;
  std::vector<Judgement> judgements_;
  std::string failure_;
};

}  // namespace attn
