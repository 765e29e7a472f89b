# libFuzzer targets. Every build compiles them, and tests/sanitize links and runs them.
option(ATTN_FUZZ "Link the fuzzers, which needs Clang" OFF)

foreach(name capture descriptors profile)
  if(ATTN_FUZZ)
    add_executable(fuzz_${name} ${name}_fuzz.cpp)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(fuzz_${name} OBJECT ${name}_fuzz.cpp)
  endif()
  target_link_libraries(fuzz_${name} PRIVATE attn_formats attn_replay)
  target_compile_options(fuzz_${name} PRIVATE -O0)
endforeach()

add_executable(fuzz_seeds seeds.cpp)
target_link_libraries(fuzz_seeds PRIVATE attn_verify attn_verify_recur)
target_compile_options(fuzz_seeds PRIVATE -O0)

if(ATTN_FUZZ)
  # Clang leaves the sanitizers' runtime to the program.
  target_link_options(attn PRIVATE LINKER:-z,undefs)
endif()
