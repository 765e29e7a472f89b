// A folder for a test's files, which goes away with all that it holds.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <stdexcept>

namespace attn::test {

class Scratch {
 public:
  Scratch() : folder_(std::filesystem::temp_directory_path() / "attn-test-XXXXXX") {
    if (mkdtemp(folder_.data()) == nullptr) throw std::runtime_error("cannot create " + folder_);
  }
  ~Scratch() { std::filesystem::remove_all(folder_); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  std::string path(const std::string& name) const { return folder_ + "/" + name; }
  int64_t files() const { return std::distance(std::filesystem::directory_iterator(folder_), {}); }

 private:
  std::string folder_;
};

}  // namespace attn::test
