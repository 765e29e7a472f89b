# Builds cases, runs them and compares their results. The tests and `attn check` share it.
add_library(attn_test_harness STATIC
  case.cpp kernels.cpp kv_store.cpp ladder.cpp layer.cpp masks.cpp picture.cpp placement.cpp
  random_case.cpp supervise.cpp target.cpp tensor.cpp util.cpp verify.cpp)
target_link_libraries(attn_test_harness PUBLIC attn_test_support Threads::Threads)
# Its time goes to the reference, so it is built to compile quickly.
set_source_files_properties(case.cpp kernels.cpp ladder.cpp picture.cpp random_case.cpp supervise.cpp
                            PROPERTIES COMPILE_OPTIONS -O0)
target_compile_options(attn_test_harness PRIVATE -O1)

# Reruns a capture and judges it. The tests and `attn replay` share it.
add_library(attn_replay STATIC ${PROJECT_SOURCE_DIR}/src/cli/replay/arguments.cpp
                               ${PROJECT_SOURCE_DIR}/src/cli/replay/audit.cpp)
target_link_libraries(attn_replay PUBLIC attn_formats attn_test_harness)
target_compile_options(attn_replay PRIVATE -O1)
