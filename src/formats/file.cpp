#include "src/formats/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <bit>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <system_error>

#include "src/base/error.h"

namespace attn::formats {
namespace {

static_assert(std::endian::native == std::endian::little, "Files hold tensors as they are.");

struct Head {
  uint32_t size;  // Of the Flatbuffer after this field.
  uint32_t root;
  std::array<char, 4> identifier;
};

[[noreturn]] void fail_with_errno(const char* action, const std::string& path) {
  const int code = errno;
  fail(ATTN_ERROR_FILE, "cannot ", action, " ", path, ": ", std::generic_category().message(code));
}

// Repeats a read or a write until all is done. False for an error, or the end of the file.
template <class Call, class Byte>
bool transfer(Call call, int descriptor, Byte* data, size_t bytes) {
  while (bytes > 0) {
    errno = ENODATA;
    const ssize_t done = call(descriptor, data, bytes);
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) return false;
    data += done;
    bytes -= done;
  }
  return true;
}

class Descriptor {
 public:
  explicit Descriptor(int value) : value_(value) {}
  ~Descriptor() {
    if (value_ >= 0) close(value_);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  int get() const { return value_; }

 private:
  int value_;
};

// A new file beside `path`, which is removed unless it takes that file's place.
class Draft {
 public:
  Draft(const std::string& path, mode_t mode)
      : mode_(mode),
        path_(destination(path)),
        draft_(draft_name(path_)),
        file_(open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode)) {
    if (file_.get() < 0) fail_with_errno("write", path_);
  }
  ~Draft() { unlink(draft_.c_str()); }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  void append(const void* data, size_t bytes) const {
    if (transfer(write, file_.get(), static_cast<const char*>(data), bytes)) return;
    fail_with_errno("write", path_);
  }

  void publish() const {
    struct stat old{};
    if (stat(path_.c_str(), &old) == 0) fchmod(file_.get(), old.st_mode & mode_);
    if (fsync(file_.get()) == 0 && rename(draft_.c_str(), path_.c_str()) == 0) return;
    fail_with_errno("write", path_);
  }

 private:
  // A rename would replace a link or a device, and not write to it.
  static std::string destination(const std::string& path) {
    struct stat status{};
    if (stat(path.c_str(), &status) != 0) {
      if (errno != ENOENT || path.empty()) fail_with_errno("write", path);
      std::array<char, PATH_MAX> target{};
      if (readlink(path.c_str(), target.data(), target.size() - 1) < 0) return path;
      // The links end, or stat would have given ELOOP.
      return destination((target[0] == '/' ? "" : folder_of(path)) + target.data());
    }
    if (!S_ISREG(status.st_mode)) {
      fail(ATTN_ERROR_FILE, "cannot write ", path, ": it is not a regular file");
    }
    const std::unique_ptr<char, void (*)(void*)> real(realpath(path.c_str(), nullptr), std::free);
    return real != nullptr ? real.get() : path;
  }

  // With its last slash, or empty.
  static std::string folder_of(const std::string& path) {
    return path.substr(0, path.rfind('/') + 1);
  }

  // Containers that share a folder may also share a process id, so the time is part of it.
  // The file's own name is not, since it may leave no room for more.
  static std::string draft_name(const std::string& path) {
    static std::atomic<uint32_t> count;
    timespec now{};
    clock_gettime(CLOCK_REALTIME, &now);
    return text(folder_of(path), "attn-", getpid(), "-", count++, "-", now.tv_nsec, ".part");
  }

  mode_t mode_;
  std::string path_;
  std::string draft_;
  Descriptor file_;
};

bool is_kind(const FileKind& kind, const Head& head) {
  return std::memcmp(head.identifier.data(), kind.identifier, head.identifier.size()) == 0;
}

// Without O_NONBLOCK, opening a pipe would wait for its writer.
int open_to_read(const std::string& path) {
  return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

void check_head(const FileKind& kind, const std::string& path, const Head& head, uint64_t bytes) {
  if (!is_kind(kind, head)) {
    std::string instead;
    for (const FileKind& other : {kCaptureFile, kSelectFile, kRecurFile, kProfileFile}) {
      if (is_kind(other, head)) instead = text(", but a ", other.name);
    }
    fail(ATTN_ERROR_FILE, path, " is not a libattn ", kind.name, instead);
  }
  if (bytes > kind.max_bytes) {
    fail(ATTN_ERROR_FILE, path, " has ", bytes, " bytes, but a ", kind.name, " has at most ",
         kind.max_bytes);
  }
  const uint64_t promised = sizeof head.size + uint64_t{head.size} + sizeof(uint32_t);
  if (bytes == promised) return;
  fail(ATTN_ERROR_FILE, path, bytes < promised ? " is truncated" : " is corrupt", ": it has ",
       bytes, " bytes, but its header says ", promised);
}

// kCrcTables[n][b] is the CRC of byte b followed by n zero bytes.
constexpr auto kCrcTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc % 2 == 1 ? 0xEDB88320 : 0);
      table[byte] = crc;
    }
  }
  return tables;
}();

}  // namespace

uint32_t crc32(Bytes bytes) {
  uint32_t crc = UINT32_MAX;
  for (uint64_t word = 0; bytes.size() >= sizeof word; bytes = bytes.subspan(sizeof word)) {
    std::memcpy(&word, bytes.data(), sizeof word);
    word ^= crc;
    crc = 0;
    for (int i = 0; i < 8; ++i) crc ^= kCrcTables[7 - i][word >> (8 * i) & 0xFF];
  }
  for (const uint8_t byte : bytes) crc = crc >> 8 ^ kCrcTables[0][(crc ^ byte) & 0xFF];
  return ~crc;
}

bool is_kind(const FileKind& kind, const std::string& path) {
  const Descriptor file(open_to_read(path));
  Head head{};
  return pread(file.get(), &head, sizeof head, 0) == sizeof head && is_kind(kind, head);
}

std::vector<uint8_t> read_file(const FileKind& kind, const std::string& path) {
  const Descriptor file(open_to_read(path));
  struct stat status{};
  if (file.get() < 0 || fstat(file.get(), &status) != 0) fail_with_errno("read", path);
  if (!S_ISREG(status.st_mode)) {
    fail(ATTN_ERROR_FILE, "cannot read ", path, ": it is not a regular file");
  }
  Head head{};
  uint32_t checksum = 0;
  const uint64_t bytes = status.st_size;
  if (bytes < sizeof head + sizeof checksum) {
    fail(ATTN_ERROR_FILE, path, " is truncated, or not a libattn ", kind.name, ": it has only ",
         bytes, " bytes");
  }
  const auto read_next = [&](void* data, size_t count) {
    if (!transfer(read, file.get(), static_cast<char*>(data), count)) fail_with_errno("read", path);
  };
  read_next(&head, sizeof head);
  check_head(kind, path, head, bytes);

  std::vector<uint8_t> flatbuffer(bytes - sizeof checksum);
  std::memcpy(flatbuffer.data(), &head, sizeof head);
  read_next(flatbuffer.data() + sizeof head, flatbuffer.size() - sizeof head);
  read_next(&checksum, sizeof checksum);
  if (checksum != crc32(flatbuffer)) {
    fail(ATTN_ERROR_FILE, path, " is corrupt: its checksum does not match");
  }
  return flatbuffer;
}

void write_file(const FileKind& kind, const std::string& path, Bytes flatbuffer) {
  const uint32_t checksum = crc32(flatbuffer);
  if (flatbuffer.size() + sizeof checksum > kind.max_bytes) {
    fail(ATTN_ERROR_UNSUPPORTED, path, " would have ", flatbuffer.size() + sizeof checksum,
         " bytes, but a ", kind.name, " has at most ", kind.max_bytes);
  }
  const Draft draft(path, kind.mode);
  draft.append(flatbuffer.data(), flatbuffer.size());
  draft.append(&checksum, sizeof checksum);
  draft.publish();
}

void require_writable(const std::string& path) { const Draft draft(path, 0600); }

}  // namespace attn::formats
