#include "src/verify/supervise.h"

#include "src/verify/util.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <system_error>

namespace attn::test {
namespace {

template <size_t kSize>
void assign(std::array<char, kSize>& field, const std::string& value) {
  field.at(value.copy(field.data(), kSize - 1)) = '\0';
}

void end_job(Progress& progress, int& count) {
  ++count;
  ++progress.job;
  progress.running = false;
}

// An exception outside a job ends the run, since it would only recur.
void run_work(const std::function<void(Progress&)>& work, Progress& progress) {
  try {
    work(progress);
  } catch (const std::exception& error) {
    std::printf("FAIL  %s\n", error.what());
    progress.begin("(setup)");
    progress.fail();
  }
}

// Returns the child's wait status.
int run_in_child(const std::function<void(Progress&)>& work, Progress& progress) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    run_work(work, progress);
    std::fflush(nullptr);
    _exit(0);
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

bool hung(int status) { return WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM; }

// Returns whether there is more to run.
bool recover(Progress& progress, int status, const Obituary& obituary) {
  if (status == 0 && !progress.running) return false;
  ++progress.restarts;
  if (progress.wants_restart) {
    progress.wants_restart = false;
    return true;
  }
  const bool in_job = progress.running;
  if (!in_job) progress.begin("(setup)");
  progress.hangs += hung(status) ? 1 : 0;
  obituary(progress, status);
  progress.fail();
  return in_job;
}

}  // namespace

void Progress::begin(const std::string& job_name, const std::string& job_details) {
  std::fflush(nullptr);
  assign(name, job_name);
  assign(details, job_details);
  running = true;
}

void Progress::pass() { end_job(*this, passed); }

void Progress::skip() { end_job(*this, skipped); }

void Progress::abandon() { end_job(*this, abandoned); }

void Progress::fail() {
  assign(failures, std::format("{} {}", failures.data(), name.data()));
  ++group_failures;
  end_job(*this, failed);
}

void Progress::restart() {
  wants_restart = true;
  std::fflush(nullptr);
  _exit(1);
}

void Progress::print_summary() const {
  const bool cut = std::strlen(failures.data()) == failures.size() - 1;
  if (failed > 0) std::printf("Failed:%s%s\n", failures.data(), cut ? "..." : "");
  if (abandoned > 0) std::printf("%d did not run, after too many hangs or crashes\n", abandoned);
  std::printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped);
}

std::shared_ptr<void> shared_bytes(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  return {memory, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

void print_obituary(const Progress& progress, int status) {
  const std::string cause =
      hung(status) ? "it hung" : std::format("the process died (status {})", status);
  std::printf("FAIL  %s: %s\n%s", progress.name.data(), cause.c_str(), progress.details.data());
}

Progress supervise(const std::function<void(Progress&)>& work, bool isolate,
                   const Obituary& obituary) {
  const auto shared = shared_array<Progress>();
  Progress& progress = shared[0];
  if (!isolate) run_work(work, progress);
  while (isolate && recover(progress, run_in_child(work, progress), obituary)) {
  }
  return progress;
}

}  // namespace attn::test
