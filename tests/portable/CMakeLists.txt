# The HIP module, built by the C++ compiler against a stand-in runtime whose devices are emulated.
add_library(attn_stand_in_runtime SHARED stand_in/runtime.cpp)
set_target_properties(attn_stand_in_runtime PROPERTIES OUTPUT_NAME amdhip64)
target_link_options(attn_stand_in_runtime PRIVATE LINKER:--exclude-libs,ALL)

attn_hip_module(attn_emulated_module CXX "gfx90a;gfx942" tests/portable/fibers.cpp
                tests/portable/chunk_instances.cpp
                tests/portable/instances.cpp tests/portable/instructions.cpp)
target_include_directories(attn_emulated_module PRIVATE stand_in)
target_link_libraries(attn_emulated_module PRIVATE attn_stand_in_runtime)
# A fortified longjmp refuses to change stacks, and kernels give shared memory any type.
target_compile_options(attn_emulated_module PRIVATE -Wno-unknown-pragmas -U_FORTIFY_SOURCE
                       -fno-strict-aliasing)
set_source_files_properties(instances.cpp PROPERTIES COMPILE_OPTIONS -O1)

# libattn.so finds the module already loaded.
set(emulator attn_stand_in_runtime -Wl,--no-as-needed attn_emulated_module -Wl,--as-needed)
foreach(name emulation hip_backend)
  add_executable(test_${name} ${name}_test.cpp)
  target_link_libraries(test_${name} PRIVATE attn_verify cmocka::cmocka ${emulator})
  add_test(NAME ${name} COMMAND test_${name})
endforeach()

add_executable(test_emulated_write ../contract/cache_write_test.cpp ../contract/write_steps_test.cpp)
target_link_libraries(test_emulated_write PRIVATE attn_test_runner ${emulator})
add_test(NAME emulated_write COMMAND test_emulated_write --emulated)

add_executable(test_emulated_sparse ../contract/lists_test.cpp ../contract/packed_test.cpp
               ../contract/select_test.cpp)
target_link_libraries(test_emulated_sparse PRIVATE attn_test_runner ${emulator})
add_test(NAME emulated_sparse COMMAND test_emulated_sparse --emulated)

add_executable(test_emulated_recur $<TARGET_OBJECTS:attn_recur_tests>)
target_link_libraries(test_emulated_recur PRIVATE attn_test_runner attn_verify_recur ${emulator})
add_test(NAME emulated_recur COMMAND test_emulated_recur --emulated)

add_executable(test_architectures architectures_test.cpp)
target_link_libraries(test_architectures PRIVATE attn_verify cmocka::cmocka)
add_test(NAME architectures COMMAND test_architectures)
