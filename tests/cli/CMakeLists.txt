# The attn command, run as a user runs it.
find_package(Python3 3.10 COMPONENTS Interpreter)
if(NOT Python3_FOUND)
  message(STATUS "libattn: no Python 3.10, so the attn command's tests are left out")
  return()
endif()

add_library(attn_faulty_device MODULE faulty_device.c)
target_link_libraries(attn_faulty_device PRIVATE ${CMAKE_DL_LIBS})

foreach(suite bench bench_operations check explain replay tune)
  add_test(NAME cli_${suite} COMMAND ${CMAKE_COMMAND} -E env ATTN=$<TARGET_FILE:attn_cli>
           FAULTY_DEVICE=$<TARGET_FILE:attn_faulty_device>
           ${Python3_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/test_${suite}.py)
endforeach()
