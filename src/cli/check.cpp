// attn check: every kernel on the device, by name, against float64.
#include <regex.h>

#include <utility>

#include "src/cli/commands.h"
#include "src/cli/error.h"
#include "src/cli/library.h"
#include "src/cli/text.h"
#include "src/verify/kernels.h"
#include "src/verify/ladder.h"
#include "src/verify/recur/ladder.h"
#include "src/verify/recur/layer.h"
#include "src/verify/select/ladder.h"
#include "src/verify/supervise.h"
#include "src/verify/verify.h"

namespace attn::cli {
namespace {

// A kernel this broken would only spend the other kernels' time.
constexpr int kMostHangs = 3;
constexpr int kMostRestarts = 10;
// For this many failures, more tokens are compared and values are shown.
constexpr int kDetailedFailures = 12;
// The most tokens of a request in a random case of the gated delta rule.
constexpr int32_t kRecurTokens = 100;

class Pattern {
 public:
  explicit Pattern(const std::string& source) {
    if (regcomp(&regex_, source.c_str(), REG_EXTENDED | REG_NOSUB) != 0) {
      throw InputError("--only is \"" + source + "\", which is not a regular expression");
    }
  }
  ~Pattern() { regfree(&regex_); }
  Pattern(const Pattern&) = delete;
  Pattern& operator=(const Pattern&) = delete;

  bool matches(const std::string& name) const {
    return regexec(&regex_, name.c_str(), 0, nullptr, 0) == 0;
  }

 private:
  regex_t regex_{};
};

class Checker {
 public:
  Checker(const CheckSettings& settings, const Pattern& only, test::Progress& progress)
      : settings_(settings),
        only_(only),
        progress_(progress),
        target_(open_target({.backend = settings.backend, .sanitized = settings.sanitized})) {}

  void run() {
    if (progress_.job == 0) {
      print("{} ({})\n", target_.info().name, target_.info().architecture);
    }
    std::vector<std::string> names;
    bool found = false;
    const auto is_wanted = [&](const attn_kernel_info& kernel) {
      names.emplace_back(kernel.name);
      const bool wanted = settings_.kernel.empty() || settings_.kernel == kernel.name;
      found = found || wanted;
      return wanted;
    };
    for (const attn_kernel_info& kernel : test::kernels_of(target_)) {
      if (!is_wanted(kernel)) continue;
      check_kernel(kernel, test::ladder(target_, kernel.phase),
                   [&](int64_t seed) { return test::random_case_for(target_, kernel, seed); });
    }
    for (const attn_kernel_info& kernel : test::recur_kernels_of(target_)) {
      if (!is_wanted(kernel)) continue;
      check_kernel(kernel, test::recur_ladder(),
                   [](int64_t seed) { return test::random_recur_case(seed, kRecurTokens); });
    }
    for (const attn_kernel_info& kernel : test::select_kernels_of(target_)) {
      if (!is_wanted(kernel)) continue;
      check_kernel(kernel, test::select_ladder(), [&](int64_t seed) {
        return test::random_select_case_for(target_, kernel, seed);
      });
    }
    if (found) return;
    throw InputError("this device has no kernel \"" + settings_.kernel + "\"; " +
                     suggest(settings_.kernel, names));
  }

 private:
  template <class Case, class Draw>
  void check_kernel(const attn_kernel_info& kernel, const std::vector<Case>& ladder,
                    const Draw& random_case) {
    const int64_t steps = std::ssize(ladder);
    bool first = true;
    for (int64_t i = 0; i < steps + settings_.cases; ++i) {
      // Random cases are named after their seeds, so that --seed S --cases 1 repeats one.
      const int64_t seed = settings_.seed + i - steps;
      const std::string name = std::format(
          "{}/{}", kernel.name, i < steps ? ladder[i].name : std::format("random-{}", seed));
      if (!only_.matches(name)) continue;
      const bool starts_kernel = std::exchange(first, false);
      if (job_++ < progress_.job) continue;
      if (starts_kernel) progress_.start_group();
      if (progress_.hangs >= kMostHangs || progress_.restarts >= kMostRestarts) {
        progress_.abandon();
        continue;
      }
      Case c = i < steps ? ladder[i] : random_case(seed);
      c.name = name;
      progress_.begin(c.name, test::describe(c));
      try {
        check_case(kernel, c, /*directed=*/i < steps);
      } catch (const std::exception& error) {
        print("FAIL  {}: {}\n{}", c.name, error.what(), test::describe(c));
        progress_.fail();
      }
      if (target_.lost()) progress_.restart();
    }
  }

  // A directed case may be another kernel's. Any other refusal is support that was lost.
  bool assign_or_skip(const attn_kernel_info& kernel, auto& c, bool directed) {
    const bool may_skip = directed && test::is_served(target_, c);
    const std::string refusal = test::assign_kernel(target_, kernel, c);
    if (!refusal.empty() && may_skip) {
      if (!settings_.quiet) print("skip  {:46} {}\n", c.name, refusal);
      progress_.skip();
      return false;
    }
    if (!refusal.empty()) throw std::runtime_error("it is refused: " + refusal);
    return true;
  }

  void check_case(const attn_kernel_info& kernel, test::Case& c, bool directed) {
    if (!assign_or_skip(kernel, c, directed)) return;
    test::Layer layer(target_, c);
    layer.step();
    const bool detailed = progress_.group_failures < kDetailedFailures;
    report(layer.spec, test::verify(layer, {.detailed = detailed}));
  }

  void check_case(const attn_kernel_info& kernel, test::RecurCase& c, bool /*directed*/) {
    test::assign_kernel(kernel, c);
    test::RecurLayer layer(target_, c);
    layer.step();
    report(layer.spec, test::verify(layer));
  }

  // Lists are right or wrong, and have no error.
  void check_case(const attn_kernel_info& kernel, test::SelectCase& c, bool directed) {
    if (!assign_or_skip(kernel, c, directed)) return;
    const std::string problems = test::problems_of(target_, c);
    if (problems.empty()) {
      if (!settings_.quiet) print("ok    {}\n", c.name);
      progress_.pass();
      return;
    }
    print("FAIL  {}: wrong lists\n{}{}", c.name, test::describe(c), problems);
    progress_.fail();
  }

  void report(const auto& c, const auto& verdict) {
    const char* name = c.name.c_str();
    if (verdict.problems.empty()) {
      if (!settings_.quiet) print("ok    {:46} {:.1e}\n", name, verdict.error);
      progress_.pass();
      return;
    }
    print("FAIL  {}: error {:.1e}, tolerance {:.0e}\n{}{}", name, verdict.error, verdict.tolerance,
          test::describe(c), verdict.problems);
    progress_.fail();
  }

  const CheckSettings& settings_;
  const Pattern& only_;
  test::Progress& progress_;
  test::Target target_;
  int job_ = 0;
};

}  // namespace

int run_check(const CheckSettings& settings) {
  const Pattern only(settings.only);
  const auto refusal = test::shared_array<ShortText>();
  const auto work = [&](test::Progress& progress) {
    try {
      Checker(settings, only, progress).run();
    } catch (const std::exception& error) {
      if (progress.running || !is_bad_input(error)) throw;
      refusal[0] = error.what();
    }
  };
  const test::Progress result = test::supervise(work, !settings.sanitized);
  if (*refusal[0].c_str() != '\0') throw InputError(refusal[0].c_str());
  if (result.job == 0) throw InputError("no case's name matches --only " + settings.only);
  result.print_summary();
  if (result.skipped == result.job) print("Nothing was checked.\n");
  return result.failed > 0 || result.passed == 0 ? kExitFailure : 0;
}

}  // namespace attn::cli
