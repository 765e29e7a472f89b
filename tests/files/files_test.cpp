// The readers and writers of captures and profiles. It runs in this folder, whose v1 files were
// written by release 0.1.0 and must never be replaced.
#include <sys/stat.h>

#include <climits>
#include <fstream>

#include "src/formats/capture.h"
#include "src/formats/profile.h"
#include "tests/contract/scratch.h"

#include "tests/contract/test.h"

namespace attn::test {
namespace {

using namespace formats;
namespace fs = std::filesystem;

std::string contents(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

void expect_refusal(const std::function<void()>& read, const std::string& words,
                    attn_status status = ATTN_ERROR_FILE) {
  try {
    read();
    expect(false, "it was not refused: " + words);
  } catch (const Error& error) {
    expect(error.status() == status && std::string(error.what()).find(words) != std::string::npos,
           std::string(error.what()) + ", but wanted: " + words);
  }
}

ATTN_TEST(stored_capture_opens) {
  const CaptureT capture = read_capture("v1.capture");
  assert_int_equal(capture.origin->library_version, 100);
  assert_int_equal(capture.plan->window, 13);
  assert_true(capture.plan->q_dtype == Dtype::f16 && capture.plan->scale == 0.25F);
  assert_string_equal(capture.choice->decode_kernel.c_str(), "cpu_decode");
  assert_true((capture.batch->q_offsets->values == std::vector<int64_t>{0, 1, 4}));
  assert_true((capture.pages->entries->values == std::vector<int64_t>{-1, 0, 1, 2, 3, 4, 5}));
  assert_int_equal(capture.k->data.size(), 6 * 4 * 2 * 16 * 2);
}

ATTN_TEST(stored_profile_opens) {
  const ProfileT profile = read_profile("v1.profile");
  assert_int_equal(profile.sections.size(), 1);
  assert_string_equal(profile.sections[0]->origin->device.c_str(), "Example");
  const EntryT& entry = *profile.sections[0]->entries.at(0);
  assert_int_equal(entry.plan->max_requests, 2);
  assert_int_equal(entry.choice->split_keys, 256);
  assert_true(entry.speedup == 2);
}

ATTN_TEST(checksum_is_zlib_s) {
  const std::vector<uint8_t> digits = {'1', '2', '3', '4', '5', '6', '7', '8', '9'};
  assert_int_equal(crc32(digits), 0xCBF43926);
}

ATTN_TEST(every_truncation_and_every_changed_byte_is_refused) {
  const Scratch scratch;
  const std::string path = scratch.path("file");
  for (const auto& [kind, name] :
       {std::pair{kCaptureFile, "v1.capture"}, {kProfileFile, "v1.profile"}}) {
    const auto expect_refused = [&](const std::string& bytes, const char* words) {
      fs::remove(path);
      std::ofstream(path, std::ios::binary) << bytes;
      expect_refusal([&] { read_file(kind, path); }, words);
    };
    const std::string whole = contents(name);
    expect_refused(whole + "\n", "is corrupt");
    for (size_t i = 0; i < whole.size(); ++i) {
      expect_refused(whole.substr(0, i), "is truncated");
      std::string changed = whole;
      changed[i] = static_cast<char>(changed[i] ^ 1 << i % 8);
      expect_refused(changed, i < 12 ? path.c_str() : "its checksum does not match");
    }
  }
}

// Reading a terabyte, or a pipe with no writer, would never end.
ATTN_TEST(huge_and_special_files_are_refused_unread) {
  const Scratch scratch;
  const std::string path = scratch.path("file");
  fs::copy_file("v1.capture", path);
  fs::resize_file(path, uint64_t{1} << 40);
  expect_refusal([&] { read_capture(path); }, "but a capture has at most 2097152000");
  expect_refusal([&] { read_profile(path); }, "not a libattn tuning profile, but a capture");
  fs::remove(path);
  assert_int_equal(mkfifo(path.c_str(), 0600), 0);
  expect_refusal([&] { read_capture(path); }, "not a regular file");
  expect_refusal([&] { write_profile({}, path); }, "not a regular file");
}

ATTN_TEST(capture_that_contradicts_itself_is_refused) {
  const Scratch scratch;
  const auto expect_refused = [&](const char* words, void (*change)(CaptureT&),
                                  attn_status status = ATTN_ERROR_FILE) {
    CaptureT capture = read_capture("v1.capture");
    change(capture);
    write_capture(capture, scratch.path("file"));
    expect_refusal([&] { read_capture(scratch.path("file")); }, words, status);
  };
  expect_refused("k has 1535 elements", [](CaptureT& c) { c.k->data.pop_back(); });
  expect_refused("q has 640 elements", [](CaptureT& c) { c.num_tokens = INT32_MAX; });
  expect_refused("q_offsets has 3", [](CaptureT& c) { c.batch->num_requests = 3; });
  expect_refused("no page 6", [](CaptureT& c) { c.pages->entries->values[1] = 6; });
  expect_refused("do not rise", [](CaptureT& c) { c.pages->offsets->values[1] = 9; });
  expect_refused("widths", [](CaptureT& c) { c.v->width = 8; });
  expect_refused("sinks has 3", [](CaptureT& c) { c.sinks.pop_back(); });
  expect_refused("type is unknown", [](CaptureT& c) { c.plan->kv_dtype = Dtype::i64; });
  expect_refused("not a name", [](CaptureT& c) { c.origin->device = "\033[2J"; });
  expect_refused("of format 3", [](CaptureT& c) { c.format_version = 3; }, ATTN_ERROR_UNSUPPORTED);
}

ATTN_TEST(misaligned_indices_are_refused) {
  std::vector<uint8_t> bytes = read_file(kCaptureFile, "v1.capture");
  // Moves kv_lens on by 4 bytes, where its first value, 19, passes for a length.
  const auto* lens = reinterpret_cast<const flatbuffers::Table*>(
      GetSizePrefixedCapture(bytes.data())->batch()->kv_lens());
  bytes[lens->GetAddressOf(Indices::VT_VALUES) - bytes.data()] += 4;
  expect_refusal([&] { parse_capture(bytes, "file"); }, "misaligned");
}

ATTN_TEST(writing_keeps_links_and_permissions) {
  const Scratch scratch;
  const auto private_file = fs::perms::owner_read | fs::perms::owner_write;
  std::ofstream(scratch.path("file")) << "old";
  fs::permissions(scratch.path("file"), private_file);
  fs::create_symlink("file", scratch.path("link"));
  write_profile(read_profile("v1.profile"), scratch.path("link"));
  assert_true(fs::is_symlink(scratch.path("link")));
  assert_true(fs::status(scratch.path("file")).permissions() == private_file);
  assert_int_equal(read_profile(scratch.path("file")).sections.size(), 1);
  assert_int_equal(scratch.files(), 2);
}

ATTN_TEST(a_link_to_a_missing_file_is_followed) {
  const Scratch scratch;
  fs::create_directory(scratch.path("folder"));
  fs::create_symlink(fs::absolute(scratch.path("folder/second")), scratch.path("first"));
  fs::create_symlink("file", scratch.path("folder/second"));
  write_profile(read_profile("v1.profile"), scratch.path("first"));
  assert_true(fs::is_symlink(scratch.path("first")));
  assert_true(fs::is_symlink(scratch.path("folder/second")));
  assert_int_equal(read_profile(scratch.path("folder/file")).sections.size(), 1);
}

ATTN_TEST(a_name_may_be_as_long_as_the_file_system_allows) {
  const Scratch scratch;
  const std::string path = scratch.path(std::string(NAME_MAX, 'n'));
  write_profile(read_profile("v1.profile"), path);
  assert_int_equal(read_profile(path).sections.size(), 1);
  assert_int_equal(scratch.files(), 1);
}

ATTN_TEST(a_path_that_leads_nowhere_is_not_writable) {
  const Scratch scratch;
  fs::create_symlink("loop", scratch.path("loop"));
  fs::create_symlink("missing/file", scratch.path("astray"));
  expect_refusal([&] { require_writable(scratch.path("loop")); }, "symbolic links");
  expect_refusal([&] { require_writable(scratch.path("astray")); }, "No such file");
  expect_refusal([&] { require_writable(""); }, "No such file");
  expect_refusal([&] { require_writable(scratch.path(std::string(NAME_MAX + 1, 'n'))); },
                 "too long");
  assert_int_equal(scratch.files(), 2);
}

ATTN_TEST(a_capture_is_its_owner_s_alone) {
  const Scratch scratch;
  const mode_t callers_mask = umask(0);
  std::ofstream(scratch.path("old")) << "readable by all";
  for (const char* name : {"new", "old"}) {
    write_capture(read_capture("v1.capture"), scratch.path(name));
    assert_int_equal(static_cast<int>(fs::status(scratch.path(name)).permissions()), 0600);
  }
  umask(0022);
  write_profile(read_profile("v1.profile"), scratch.path("profile"));
  assert_int_equal(static_cast<int>(fs::status(scratch.path("profile")).permissions()), 0644);
  umask(callers_mask);
}

}  // namespace
}  // namespace attn::test
