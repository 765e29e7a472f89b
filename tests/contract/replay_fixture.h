// What the tests of several operations' captures share.
#pragma once

#include "src/verify/replay_buffers.h"
#include "tests/contract/scratch.h"
#include "tests/contract/test.h"

namespace attn::test {

// Its memory is fresh, and lives as long as it does.
inline ReplayDevice fresh_device(Target& target, int32_t multiprocessors = 0) {
  const auto memory = std::make_shared<std::vector<std::shared_ptr<char>>>();
  const auto place = [&target, memory](const void* data, uint64_t bytes) {
    memory->emplace_back(target.allocate("a replay's buffer", bytes, 0xFF),
                         [&target](char* buffer) { target.release(buffer); });
    if (data != nullptr) target.upload(memory->back().get(), data, bytes);
    return memory->back().get();
  };
  return {target.backend(multiprocessors), target.stream(), place,
          std::bind_front(&Target::download, &target), [](attn_status status) { require(status); }};
}

// A copy of the capture is changed and written, and `read` must refuse it with these words.
template <typename Capture, typename Change>
void expect_corrupt(Capture capture, Capture (*read)(const std::string&), const char* words,
                    const Change& change) {
  const Scratch scratch;
  change(capture);
  write_capture(capture, scratch.path("changed"));
  try {
    read(scratch.path("changed"));
    expect(false, std::string("a file was accepted, though ") + words);
  } catch (const Error& error) {
    expect(error.status() == ATTN_ERROR_FILE &&
               std::string(error.what()).find(words) != std::string::npos,
           error.what());
  }
}

}  // namespace attn::test
