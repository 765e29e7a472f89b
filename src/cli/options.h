// A command's flags, declared once for both parsing and --help.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace attn::cli {

class Options {
 public:
  using Handler = std::function<void(const std::string& value)>;

  explicit Options(std::string usage) : usage_(std::move(usage)) {}

  // A flag without a `placeholder` takes no value.
  void add(const char* name, const char* placeholder, const char* help, Handler handler);
  void add(const char* name, const char* placeholder, const char* help, std::string* value);
  void add(const char* name, const char* help, int32_t* count);  // A whole number, at least 0.
  void add(const char* name, const char* help, double* amount);  // A number, at least 0.
  void add(const char* name, const char* help, bool* given);

  // The one word that is not a flag, which must be given.
  void add_operand(const char* placeholder, std::string* value);

  // Calls the handlers in the order of the command line, whose first word is the command's name.
  // Returns false when it printed the help instead.
  [[nodiscard]] bool parse(int argc, char** argv) const;

 private:
  struct Flag {
    const char* name;
    const char* placeholder;
    const char* help;
    Handler handler;
  };

  void print_help() const;
  [[noreturn]] void refuse(const std::string& word) const;

  std::string usage_;
  std::vector<Flag> flags_;
  const char* operand_name_ = nullptr;
  std::string* operand_ = nullptr;
};

int32_t parse_count(const std::string& text);
double parse_amount(const std::string& text);

}  // namespace attn::cli
