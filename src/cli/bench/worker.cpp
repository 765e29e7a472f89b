#include "src/cli/bench/worker.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <system_error>

#include "src/cli/error.h"
#include "src/cli/text.h"

namespace attn::cli {

void Worker::Channel::write(const void* data, size_t bytes) const {
  // Messages are shorter than PIPE_BUF, so each arrives whole or not at all.
  if (::write(descriptor_, data, bytes) != static_cast<ssize_t>(bytes)) _exit(kExitFailure);
}

Worker::Worker(const std::function<void(const Channel&)>& body) {
  std::array<int, 2> ends{};
  std::fflush(nullptr);  // Or both processes would write what is buffered.
  child_ = pipe(ends.data()) == 0 ? fork() : -1;
  if (child_ < 0) throw std::system_error(errno, std::generic_category(), "cannot start a process");
  if (child_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    close(ends[0]);
    try {
      body(Channel(ends[1]));
    } catch (const std::exception& error) {
      std::fprintf(stderr, "attn: %s\n", error.what());
      _exit(kExitFailure);
    }
    _exit(0);
  }
  close(ends[1]);
  descriptor_ = ends[0];
}

std::string Worker::read(void* data, size_t bytes, double seconds) {
  pollfd waiting = {.fd = descriptor_, .events = POLLIN, .revents = 0};
  const int milliseconds = static_cast<int>(std::min<double>(seconds * 1000, INT_MAX));
  if (poll(&waiting, 1, seconds > 0 ? milliseconds : -1) == 0) {
    stop();
    return format("no result within %g s (see --timeout)", seconds);
  }
  if (::read(descriptor_, data, bytes) == static_cast<ssize_t>(bytes)) return "";
  const int status = stop();
  if (WIFSIGNALED(status)) return format("its process ended: %s", strsignal(WTERMSIG(status)));
  return format("its process exited with status %d", WEXITSTATUS(status));
}

int Worker::stop() {
  int status = 0;
  if (child_ > 0) {
    kill(child_, SIGKILL);
    waitpid(child_, &status, 0);
    close(descriptor_);
    child_ = 0;
  }
  return status;
}

}  // namespace attn::cli
