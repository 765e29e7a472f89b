// attn bench: its flags, and the loop over rows in each of its three modes.
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "src/cli/bench/compare.h"
#include "src/cli/bench/first_call.h"
#include "src/cli/bench/report.h"
#include "src/cli/commands.h"
#include "src/cli/error.h"
#include "src/cli/text.h"
#include "src/verify/supervise.h"

namespace attn::cli {
namespace {

constexpr double kGpuTimeoutSeconds = 60;

double timeout_on(const attn_device_info& device, const BenchSettings& settings) {
  return settings.timeout.value_or(device.device_type == ATTN_DEVICE_CPU ? 0 : kGpuTimeoutSeconds);
}

bool same_file(const std::string& a, const std::string& b) {
  struct stat first{};
  struct stat second{};
  return stat(a.c_str(), &first) == 0 && stat(b.c_str(), &second) == 0 &&
         first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

std::vector<Workload> choose_workloads(const BenchSettings& settings) {
  return matching_workloads(
      settings.workloads.empty()
          ? standard_workloads()
          : parse_workloads(read_text(settings.workloads), settings.workloads),
      settings.only);
}

// A kernel that faults ruins its process's GPU context, and one that hangs never returns, so jobs
// run in a child. `job` returns whether its process can go on. `lost` is told why one did not end.
void run_jobs(size_t count, double timeout, const std::function<bool(size_t)>& job,
              const std::function<void(size_t, const std::string&)>& lost) {
  const auto work = [&](test::Progress& progress) {
    while (std::cmp_less(progress.job, count)) {
      progress.begin("row");
      alarm(static_cast<unsigned>(std::min(std::ceil(timeout), 1e9)));
      const bool usable = job(progress.job);
      alarm(0);
      progress.pass();
      if (!usable) progress.restart();
    }
  };
  const auto obituary = [&](const test::Progress& progress, int status) {
    std::string cause = std::format("its process exited with status {}", WEXITSTATUS(status));
    if (WIFSIGNALED(status)) {
      cause = WTERMSIG(status) == SIGALRM
                  ? std::format("no result within {:g} s (see --timeout)", timeout)
                  : std::format("its process ended: {}", strsignal(WTERMSIG(status)));
    }
    if (progress.running && std::cmp_less(progress.job, count)) lost(progress.job, cause);
  };
  test::supervise(work, /*isolate=*/true, obituary);
}

// Asked of a child, since a process that has used a GPU cannot pass it on.
attn_device_info find_device(const Setup& setup) {
  const auto device = test::shared_array<attn_device_info>();
  const auto failure = test::shared_array<ShortText>();
  const auto bad_input = test::shared_array<bool>();
  const auto ask = [&](size_t) {
    try {
      device[0] = device_info(create_backend(setup.backend).get());
    } catch (const std::exception& error) {
      failure[0] = error.what();
      bad_input[0] = is_bad_input(error);
    }
    return true;
  };
  run_jobs(1, 0, ask, [&](size_t, const std::string& cause) { failure[0] = cause; });
  if (*failure[0].c_str() == '\0') return device[0];
  if (bad_input[0]) throw InputError(failure[0].c_str());
  throw std::runtime_error(std::string("cannot open the device: ") + failure[0].c_str());
}

bool time_rows(const BenchSettings& settings, const std::vector<Workload>& rows) {
  std::optional<Comparison> comparison;
  if (!settings.compare.empty()) comparison.emplace(settings.compare);
  const Setup setup = {settings.backend, settings.kernels};
  const attn_device_info device = find_device(setup);
  if (comparison) comparison->select(card_name(device.name), method_on(device), rows);

  print_profile_note(device);
  Report report(device, rows, settings.csv);
  std::optional<Bench> bench;  // Each child makes its own.
  const auto measure = [&](size_t i) {
    if (!bench) bench.emplace(setup);
    const Result result = bench->measure(rows[i].spec);
    alarm(0);  // A slow reader of the table is no hang.
    report.add(i, result);
    return result.outcome != Outcome::kFailed;
  };
  run_jobs(rows.size(), timeout_on(device, settings), measure,
           [&](size_t i, const std::string& cause) {
             Result result;
             result.message = cause;
             report.add(i, result);
           });
  report.print_summary();
  const int regressions =
      comparison ? comparison->print_regressions(report.times(), settings.noise_percent) : 0;
  return regressions == 0 && report.times().size() == rows.size();
}

bool time_first_calls(const BenchSettings& settings, const std::vector<Workload>& rows) {
  Setup setup = {settings.backend, settings.kernels};
  const attn_device_info device = find_device(setup);
  setup.backend.device_type = device.device_type;
  setup.backend.device_index = device.device_index;
  print_first_call_header(device);
  bool all_ran = true;
  const auto call = test::shared_array<FirstCall>();
  for (const Workload& row : rows) {
    const auto measure = [&](size_t) {
      call[0] = measure_first_call(setup, row.spec);
      return true;
    };
    run_jobs(1, timeout_on(device, settings), measure,
             [&](size_t, const std::string& cause) { call[0].failure = cause; });
    print_first_call(row.name, call[0]);
    all_ran = all_ran && *call[0].failure.c_str() == '\0';
  }
  return all_ran;
}

// In this process, which is the one that a profiler watches.
bool launch_rows(const BenchSettings& settings, const std::vector<Workload>& rows) {
  const Setup setup = {settings.backend, settings.kernels};
  Bench bench(setup);
  bool all_ran = true;
  for (const Workload& row : rows) {
    try {
      print("{}: launched {}\n", row.name, bench.launch(row.spec));
    } catch (const std::runtime_error& error) {
      print("{}: {}\n", row.name, error.what());
      all_ran = false;
    }
  }
  return all_ran;
}

}  // namespace

int run_bench(const BenchSettings& settings) {
  const char* profile = settings.backend.profile;
  if (profile == nullptr) profile = std::getenv("ATTN_PROFILE");
  for (const char* input : {settings.workloads.c_str(), settings.compare.c_str(), profile}) {
    if (input == nullptr || !same_file(settings.csv, input)) continue;
    throw InputError("--csv would overwrite " + settings.csv + ", which this run reads");
  }
  const std::vector<Workload> rows = choose_workloads(settings);
  auto* mode = time_rows;
  if (settings.first_call) mode = time_first_calls;
  if (settings.once) mode = launch_rows;
  return mode(settings, rows) ? 0 : kExitFailure;
}

}  // namespace attn::cli
