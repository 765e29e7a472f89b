# The C examples. Each checks its own result, so each is also a test.
add_library(attn_example_common STATIC common.c)
target_link_libraries(attn_example_common PUBLIC attn attn_reference m)

add_executable(attn_hello hello.c)
target_link_libraries(attn_hello PRIVATE attn)

add_executable(attn_demo demo/engine.c demo/main.c demo/model.c)
add_executable(attn_mla mla/decode.c mla/layer.c mla/main.c mla/model.c mla/prefill.c)
add_executable(attn_sparse sparse.c)
foreach(example demo mla sparse)
  target_link_libraries(attn_${example} PRIVATE attn_example_common)
endforeach()

if(ATTN_BUILD_TESTS)
  foreach(example hello demo mla sparse)
    add_test(NAME example_${example} COMMAND attn_${example})
  endforeach()
  set_tests_properties(example_hello PROPERTIES PASS_REGULAR_EXPRESSION "^7\\.000\n$")
endif()
