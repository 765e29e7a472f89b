add_executable(test_files files_test.cpp)
target_link_libraries(test_files PRIVATE attn_test_runner attn_formats)
add_test(NAME files COMMAND test_files --cpu WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
