// The envelope of every file: a size-prefixed Flatbuffer with an identifier, and then its CRC-32.
// Failures throw attn::Error with the file's path.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace attn::formats {

using Bytes = std::span<const uint8_t>;

struct FileKind {
  const char* name;
  const char* identifier;
  uint64_t max_bytes;
  uint32_t mode;  // The most permissions that such a file gets.
};

// Flatbuffers count bytes in 31 bits. A capture holds users' data, so it is its owner's alone.
inline constexpr FileKind kCaptureFile{"capture", "ATNC", uint64_t{2000} << 20, 0600};
inline constexpr FileKind kSelectFile{"capture of attn_select", "ATNS", kCaptureFile.max_bytes,
                                      0600};
inline constexpr FileKind kRecurFile{"capture of attn_recur", "ATNR", kCaptureFile.max_bytes, 0600};
inline constexpr FileKind kProfileFile{"tuning profile", "ATNP", uint64_t{4} << 20, 0666};

// Whether the file starts as one of this kind does. False if it cannot be read.
bool is_kind(const FileKind& kind, const std::string& path);

// Returns the Flatbuffer, once the file's kind, size and checksum are right.
std::vector<uint8_t> read_file(const FileKind& kind, const std::string& path);

// Readers see the old file or the new one, whole. After a failure the old one is still there.
void write_file(const FileKind& kind, const std::string& path, Bytes flatbuffer);

// Fails now if write_file could not create its file.
void require_writable(const std::string& path);

// As in zlib.
uint32_t crc32(Bytes bytes);

}  // namespace attn::formats
