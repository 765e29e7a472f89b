// A program with a C++ runtime of its own links the static library, and both throw and format text.
#include <attn/attn.h>

#include <iostream>
#include <sstream>
#include <stdexcept>

int main() {
  const attn_backend_desc desc{
      .struct_size = sizeof desc, .device_type = ATTN_DEVICE_CPU, .threads = -12};
  attn_backend* backend = nullptr;
  try {
    std::ostringstream message;
    message << attn_backend_create(&desc, &backend) << ": " << attn_last_error();
    throw std::runtime_error(message.str());
  } catch (const std::exception& error) {
    const std::string message = error.what();
    std::cout << message << '\n';
    return message.starts_with("1: ") && message.find("-12") != std::string::npos ? 0 : 1;
  }
}
