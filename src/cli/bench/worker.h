// A child process that sends back plain structs. A kernel that faults ruins its process's GPU
// context, and one that hangs never returns, so measurements run where they can be abandoned.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <functional>
#include <string>
#include <type_traits>

namespace attn::cli {

class Worker {
 public:
  class Channel {
   public:
    explicit Channel(int descriptor) : descriptor_(descriptor) {}

    template <typename Message>
    void send(const Message& message) const {
      static_assert(std::is_trivially_copyable_v<Message>);
      write(&message, sizeof message);
    }

   private:
    void write(const void* data, size_t bytes) const;
    int descriptor_;
  };

  // Runs `body` in a fork of this process, which must not have touched a GPU or started a thread.
  explicit Worker(const std::function<void(const Channel&)>& body);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() { stop(); }

  // Waits for the next message, for ever if `seconds` is 0. Returns "", or else why none came.
  template <typename Message>
  std::string receive(Message* message, double seconds) {
    return read(message, sizeof *message, seconds);
  }

 private:
  std::string read(void* data, size_t bytes, double seconds);
  int stop();  // Returns the child's wait status.

  pid_t child_ = 0;
  int descriptor_ = -1;
};

}  // namespace attn::cli
