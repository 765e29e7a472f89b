# Runs tests on each backend. The stress tests use it too.
add_library(attn_test_runner OBJECT expect.cpp main.cpp)
target_link_libraries(attn_test_runner PUBLIC attn_verify cmocka::cmocka)
# Their time goes to the library and the reference, so tests are built to compile quickly.
target_compile_options(attn_test_runner PUBLIC -O0)

# These also run on the emulated GPU.
add_library(attn_recur_tests OBJECT recur_test.cpp recur_chunks_test.cpp recur_errors_test.cpp recur_rules_test.cpp)
target_link_libraries(attn_recur_tests PUBLIC attn_test_runner attn_verify_recur)

add_executable(attn_tests
  header_in_c99.c new_tokens.cpp
  abi_test.cpp cache_write_test.cpp cache_move_test.cpp capture_test.cpp determinism_test.cpp
  errors_test.cpp faults_test.cpp graph_test.cpp harness_test.cpp layouts_test.cpp
  lists_test.cpp long_context_test.cpp masks_test.cpp merge_test.cpp nan_test.cpp ordering_test.cpp
  packed_test.cpp pairs_test.cpp random_test.cpp range_test.cpp scores_test.cpp select_test.cpp
  selection_test.cpp recur_capture_test.cpp select_capture_test.cpp shortcuts_test.cpp sizes_test.cpp
  sparse_prompts_test.cpp tuning_test.cpp write_steps_test.cpp)
if(ATTN_WITH_CUDA)
  target_sources(attn_recur_tests PRIVATE late_copy.cu)
  target_compile_definitions(attn_recur_tests PRIVATE ATTN_TEST_CUDA)
  target_compile_definitions(attn_tests PRIVATE ATTN_TEST_CUDA)
endif()
target_link_libraries(attn_tests PRIVATE attn_test_runner attn_recur_tests attn_formats attn_replay)
set_source_files_properties(header_in_c99.c PROPERTIES COMPILE_OPTIONS
                            "-std=c99;-pedantic-errors;-Werror=padded")

add_test(NAME contract COMMAND attn_tests)
add_test(NAME contract_misses_a_gpu COMMAND sh -c
         "! CUDA_VISIBLE_DEVICES=-1 HIP_VISIBLE_DEVICES=-1 \"$0\" --gpu >/dev/null" $<TARGET_FILE:attn_tests>)
if(ATTN_BUILD_CLI)
  add_test(NAME check COMMAND attn_cli check --quiet)
endif()
