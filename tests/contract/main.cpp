// Runs the tests through cmocka, one line for each, and goes on after a crash or a hang.
#include <fnmatch.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <string_view>

#include "src/verify/kernels.h"
#include "src/verify/supervise.h"

#include "tests/contract/test.h"

namespace attn::test {
namespace {

constexpr const char* kUsage =
    "usage: attn_tests [--cpu | --gpu | --emulated] [--sanitized] [PATTERN...]\n"
    "  --cpu, --gpu  use only this backend, which must be there\n"
    "  --emulated    use only the emulated GPU, in a program that is linked with it\n"
    "  --sanitized   for memory checkers: fewer cases, one process and no guard bytes\n"
    "  PATTERN       run the tests whose name holds it; * and ? are wildcards\n";

constexpr const char* kNoGpu = "this machine has no GPU that this build serves";
constexpr int kFailuresShown = 4;  // For each test.
constexpr int kMostHangs = 5;

struct Test {
  std::string name;
  Runs runs;
  void (*body)(Target&);
};

std::vector<Test>& all_tests() {
  static std::vector<Test> tests;
  return tests;
}

struct Settings {
  bool cpu = true;
  bool gpu = true;
  bool emulated = false;
  bool sanitized = false;
  std::vector<std::string> patterns;

  bool selects(const std::string& name) const {
    return patterns.empty() || std::any_of(patterns.begin(), patterns.end(), [&](const auto& p) {
             return fnmatch(("*" + p + "*").c_str(), name.c_str(), 0) == 0;
           });
  }
};

// The test that is running.
struct Current {
  const Test* test = nullptr;
  Target* target = nullptr;
  Progress* progress = nullptr;
  std::string name;
  std::string variant;
  int failures = 0;
} current;

void run_guarded(const std::function<void()>& body) {
  try {
    body();
  } catch (const std::exception& error) {
    expect(false, error.what());
  }
}

void cmocka_entry(void** /*state*/) {
  // After a crash the supervisor's fresh process is safer than cmocka's jump out of the handler.
  for (const int signal : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) std::signal(signal, SIG_DFL);
  run_guarded([] { current.test->body(*current.target); });
  if (const std::string damage = current.target->take_damage(); !damage.empty()) {
    expect(false, damage);
  }
  assert_int_equal(current.failures, 0);
}

// Of all that cmocka says about a test, only why an assertion failed is wanted.
void print_assertion(const char* format, va_list arguments) {
  if (std::strstr(format, "ERROR") == nullptr || current.failures > 0) return;
  std::printf("%s %s:\n", current.name.c_str(), current.variant.c_str());
  std::vprintf(format, arguments);
}

void run_test(const Test& test, const std::string& name, Target& target, Progress& progress) {
  progress.begin(name);
  current = {&test, &target, &progress, name};
  const auto start = std::chrono::steady_clock::now();
  const std::array<CMUnitTest, 1> group{{{name.c_str(), cmocka_entry}}};
  const int failed = _cmocka_run_group_tests("attn", group.data(), 1, nullptr, nullptr);
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  if (failed != 0) {
    std::printf("FAIL  %s\n", name.c_str());
    progress.fail();
  } else {
    std::printf("ok    %-72s %5.2f s\n", name.c_str(), time.count());
    progress.pass();
  }
  if (target.lost()) progress.restart();
}

// Null for a GPU that is not there.
std::unique_ptr<Target> open_target(bool gpu, const Settings& settings) {
  TargetOptions options{.sanitized = settings.sanitized, .emulated = settings.emulated};
  options.backend.device_type = gpu ? ATTN_DEVICE_AUTO : ATTN_DEVICE_CPU;
  if (settings.emulated) options.backend.device_type = ATTN_DEVICE_HIP;
  auto target = std::make_unique<Target>(options);
  return target->is_gpu() == gpu ? std::move(target) : nullptr;
}

void run_tests(const Settings& settings, Progress& progress) {
  const CMCallbacks callbacks{print_assertion, print_assertion};
  cmocka_set_callbacks(&callbacks);
  std::stable_sort(all_tests().begin(), all_tests().end(), [](const Test& a, const Test& b) {
    return a.name.substr(0, a.name.find('/')) < b.name.substr(0, b.name.find('/'));
  });
  int job = 0;
  for (const bool gpu : {false, true}) {
    if (!(gpu ? settings.gpu : settings.cpu)) continue;
    const std::unique_ptr<Target> target = open_target(gpu, settings);
    if (target == nullptr && !settings.cpu)
      throw std::runtime_error(std::format("--gpu: {}", kNoGpu));
    const int skipped_before = progress.skipped;
    for (const Test& test : all_tests()) {
      const std::string name = (gpu ? "gpu/" : "cpu/") + test.name;
      if (test.runs == (gpu ? Runs::kOnce : Runs::kOnGpu) || !settings.selects(name)) continue;
      if (job++ < progress.job) continue;
      if (target == nullptr) {
        progress.skip();
      } else if (test.runs == Runs::kUnsanitized && settings.sanitized) {
        std::printf("skip  %s: too slow under a memory checker\n", name.c_str());
        progress.skip();
      } else if (progress.hangs >= kMostHangs) {
        progress.abandon();
      } else {
        run_test(test, name, *target, progress);
      }
    }
    if (target != nullptr) continue;
    std::printf("skip  %d GPU tests: %s\n", progress.skipped - skipped_before, kNoGpu);
  }
}

}  // namespace

bool register_test(const char* file, const char* name, Runs runs, void (*body)(Target&)) {
  std::string_view topic = file;
  topic = topic.substr(topic.rfind('/') + 1);
  all_tests().push_back({std::string(topic.substr(0, topic.rfind('_'))) + "/" + name, runs, body});
  return true;
}

void expect(bool holds, const std::string& otherwise) {
  if (holds || ++current.failures > kFailuresShown) return;
  std::printf("%s %s: %s%s", current.name.c_str(), current.variant.c_str(), otherwise.c_str(),
              otherwise.ends_with('\n') ? "" : "\n");
}

void expect_right(Layer& layer, const VerifyOptions& options) {
  if (current.failures > kFailuresShown) return;
  const Verdict verdict = verify(layer, options);
  if (verdict.problems.empty()) return;
  expect(false, std::format("error {:.1e}, tolerance {:.0e}\n", verdict.error, verdict.tolerance) +
                    describe(layer.spec) + verdict.problems);
}

void variant(const std::string& name, const std::function<void()>& body) {
  if (current.target->lost()) return;
  const std::string outer = current.variant;
  current.variant += (outer.empty() || name.empty() ? "" : ", ") + name;
  current.progress->begin(current.name, "  in " + current.variant + "\n");
  run_guarded(body);
  current.variant = outer;
}

void expect_right(Target& target, const Case& c, const std::function<void(Layer&)>& more) {
  variant(c.name, [&] {
    current.progress->begin(current.name, "  in " + current.variant + "\n" + describe(c));
    Layer layer(target, c);
    layer.step();
    expect_right(layer);
    if (more) more(layer);
  });
  // A plan with room for longer queries would give these to the prefill kernel.
  if (c.plan.decode_kernel != nullptr || !target.is_cuda()) return;
  const attn_plan_desc desc = plan_desc_of(c);
  const auto is_drafts = [](const attn_kernel_info& kernel) {
    return kernel.verdict == ATTN_VERDICT_CHOSEN && std::string_view(kernel.name) == "sm90_drafts";
  };
  if (!std::ranges::any_of(explain_all(target.backend(), &desc), is_drafts)) return;
  Case in_prefill = c;
  in_prefill.name += ", in prefill";
  in_prefill.plan.decode_kernel = "sm90_decode";
  expect_right(target, in_prefill, more);
}

}  // namespace attn::test

int main(int argc, char** argv) {
  using namespace attn::test;
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
  Settings settings;
  for (const std::string& word : std::vector<std::string>(argv + 1, argv + argc)) {
    if (word == "--cpu" || word == "--gpu" || word == "--emulated") {
      settings.cpu = word == "--cpu";
      settings.gpu = !settings.cpu;
      settings.emulated = word == "--emulated";
    } else if (word == "--sanitized") {
      settings.sanitized = true;
    } else if (word.starts_with('-')) {
      std::fputs(kUsage, word == "--help" ? stdout : stderr);
      return word == "--help" ? 0 : 2;
    } else {
      settings.patterns.push_back(word);
    }
  }
  const Progress result =
      supervise([&](Progress& progress) { run_tests(settings, progress); }, !settings.sanitized);
  result.print_summary();
  return result.failed > 0 || result.passed == 0 ? 1 : 0;
}
