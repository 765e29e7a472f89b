// Reading files as people save them, and small string helpers.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace attn::cli {

// A whole text file as UTF-8, without its byte-order mark. UTF-16 is converted.
std::string read_text(const std::string& path);

[[gnu::format(printf, 1, 2)]] std::string format(const char* pattern, ...);

std::string join(const std::vector<std::string>& parts, std::string_view separator = ", ");
std::string trim(std::string_view text);
std::string lower(std::string text);

// The finite number that is all of `text`.
std::optional<double> parse_number(const std::string& text);

// For a word that is not in `known`: "did you mean ...?" where one is close, or else all of them.
std::string suggest(const std::string& word, const std::vector<std::string>& known);

}  // namespace attn::cli
