#include "src/cli/options.h"

#include <getopt.h>

#include <cmath>
#include <cstdio>

#include "src/cli/error.h"
#include "src/cli/text.h"

namespace attn::cli {

int32_t parse_count(const std::string& text) {
  const double value = parse_number(text).value_or(-1);
  if (value < 0 || value > INT32_MAX || value != std::floor(value)) {
    throw InputError(format("\"%s\" is not a whole number from 0 to %d", text.c_str(), INT32_MAX));
  }
  return static_cast<int32_t>(value);
}

double parse_amount(const std::string& text) {
  const double value = parse_number(text).value_or(-1);
  if (value < 0) throw InputError("\"" + text + "\" is not a number of at least 0");
  return value;
}

void Options::add(const char* name, const char* placeholder, const char* help, Handler handler) {
  flags_.push_back({name, placeholder, help, std::move(handler)});
}

void Options::add(const char* name, const char* placeholder, const char* help, std::string* value) {
  add(name, placeholder, help, [value](const std::string& text) { *value = text; });
}

void Options::add(const char* name, const char* help, int32_t* count) {
  add(name, "N", help, [count](const std::string& text) { *count = parse_count(text); });
}

void Options::add(const char* name, const char* help, double* amount) {
  add(name, "X", help, [amount](const std::string& text) { *amount = parse_amount(text); });
}

void Options::add(const char* name, const char* help, bool* given) {
  add(name, nullptr, help, [given](const std::string&) { *given = true; });
}

void Options::add_operand(const char* placeholder, std::string* value) {
  operand_name_ = placeholder;
  operand_ = value;
}

bool Options::parse(int argc, char** argv) const {
  constexpr int kFirstFlag = 256;  // Above every character that getopt_long returns.
  std::vector<option> table = {{"help", no_argument, nullptr, 'h'}};
  for (const Flag& flag : flags_) {
    const int code = kFirstFlag + static_cast<int>(&flag - flags_.data());
    table.push_back({flag.name, flag.placeholder ? required_argument : no_argument, nullptr, code});
  }
  table.push_back({});

  optind = 0;
  while (true) {
    const int word = optind == 0 ? 1 : optind;
    const int code = getopt_long(argc, argv, "+:h", table.data(), nullptr);
    if (code == -1) {
      if (optind == argc || operand_ == nullptr || !operand_->empty()) break;
      *operand_ = argv[optind++];
      if (optind == argc) break;
      continue;
    }
    if (code == 'h') {
      print_help();
      return false;
    }
    if (code == ':') throw InputError(std::string(argv[word]) + " needs a value");
    if (code == '?') refuse(argv[word]);
    const Flag& flag = flags_[code - kFirstFlag];
    try {
      if (flag.placeholder && *optarg == '\0') throw InputError("the value is empty");
      flag.handler(flag.placeholder ? optarg : "");
    } catch (const InputError& error) {
      throw InputError(format("--%s: %s", flag.name, error.what()));
    }
  }
  if (optind < argc) refuse(argv[optind]);
  if (operand_ != nullptr && operand_->empty())
    throw InputError(format("give a %s", operand_name_));
  return true;
}

void Options::refuse(const std::string& word) const {
  const std::string name = word.substr(0, word.find('='));
  std::vector<std::string> names = {"--help"};
  for (const Flag& flag : flags_) {
    names.push_back(std::string("--") + flag.name);
    if (name == names.back()) throw InputError(name + " takes no value");
  }
  throw InputError("unknown argument \"" + name + "\"; " + suggest(name, names));
}

void Options::print_help() const {
  std::printf("usage: %s\n\n", usage_.c_str());
  for (const Flag& flag : flags_) {
    const std::string left = format("--%s %s", flag.name, flag.placeholder ? flag.placeholder : "");
    std::printf("  %-26s%s\n", left.c_str(), flag.help);
  }
}

}  // namespace attn::cli
