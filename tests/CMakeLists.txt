find_package(cmocka REQUIRED)

# A copy of cmocka lies beside the programs, so that the build folder runs on another machine.
add_custom_target(attn_cmocka_copy
  COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:cmocka::cmocka>
          ${PROJECT_BINARY_DIR}/$<TARGET_SONAME_FILE_NAME:cmocka::cmocka>)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
list(PREPEND CMAKE_BUILD_RPATH $ORIGIN)

add_subdirectory(contract)
add_subdirectory(core)
add_subdirectory(package)
add_subdirectory(schedule)
