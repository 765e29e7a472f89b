// The attn command. It reaches the library through the public header alone, and shares only the
// file formats with it.
#include <fcntl.h>
#include <unistd.h>

#include <cstdio>

#include "src/base/error.h"
#include "src/cli/command_line.h"
#include "src/cli/error.h"

namespace attn::cli {
namespace {

void require_output(bool works) {
  if (!works) throw std::runtime_error("cannot write to standard output");
}

int fail(const std::exception& error, int status) {
  std::fflush(stdout);
  std::fprintf(stderr, "attn: %s\n", error.what());
  return status;
}

}  // namespace
}  // namespace attn::cli

int main(int argc, char** argv) {
  using namespace attn::cli;
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);  // A run that is cut short keeps its lines.
  try {
    // If it is closed, the first file that a command opens would take its place.
    require_output(fcntl(STDOUT_FILENO, F_GETFD) >= 0);
    const int status = run_command_line(argc, argv);
    require_output(std::fflush(stdout) == 0 && std::ferror(stdout) == 0);
    return status;
  } catch (const attn::Error& error) {  // From the file formats.
    return fail(error, kExitBadInput);
  } catch (const std::exception& error) {
    return fail(error, is_bad_input(error) ? kExitBadInput : kExitFailure);
  }
}
