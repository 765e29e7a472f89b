// Reads and fills the caller's structs, which may come from an older or a newer header.
#pragma once

#include "src/core/require.h"

#include <cstddef>

namespace attn {

void read_struct(const char* name, const void* given, void* ours, size_t our_size);
void fill_struct(const char* name, void* given, const void* ours, size_t our_size);

// Fields that the caller's struct lacks are zero.
template <class Struct>
Struct read(const char* name, const Struct* given) {
  Struct ours;
  read_struct(name, given, &ours, sizeof ours);
  return ours;
}

// Keeps the caller's struct_size, and zeroes any fields that this version lacks.
template <class Struct>
void fill(const char* name, Struct* given, const Struct& ours) {
  fill_struct(name, given, &ours, sizeof ours);
}

template <class T>
T& deref(const char* name, T* pointer) {
  require(pointer != nullptr, name, " is NULL");
  return *pointer;
}

}  // namespace attn
