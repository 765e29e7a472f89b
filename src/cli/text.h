// Reading and printing text, and small string helpers.
#pragma once

#include <array>
#include <cstdint>
#include <format>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace attn::cli {

// A string that processes can share as plain bytes.
class ShortText {
 public:
  ShortText& operator=(const std::string& text) {
    letters_[text.copy(letters_.data(), letters_.size() - 1)] = '\0';
    return *this;
  }
  [[nodiscard]] const char* c_str() const { return letters_.data(); }

 private:
  std::array<char, 1000> letters_{};
};

// A whole UTF-8 file, without its byte-order mark.
std::string read_text(const std::string& path);

// C++23's std::print. main() checks that standard output took everything.
void vprint(std::string_view pattern, std::format_args values);
template <typename... Values>
void print(std::format_string<Values...> pattern, Values&&... values) {
  vprint(pattern.get(), std::make_format_args(values...));
}

std::string join(const std::vector<std::string>& parts, std::string_view separator = ", ");
std::string trim(std::string_view text);
std::string lower(std::string text);

// The finite number that is all of `text`.
std::optional<double> parse_number(const std::string& text);
// These two throw for anything but a number of at least 0.
int32_t parse_count(const std::string& text);
double parse_amount(const std::string& text);

// For a word that is not in `known`: "did you mean ...?" where one is close, or else all of them.
std::string suggest(const std::string& word, const std::vector<std::string>& known);

}  // namespace attn::cli
