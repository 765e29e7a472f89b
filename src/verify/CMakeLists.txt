# The float64 reference and the device layer, which are all that the examples use.
add_library(attn_reference STATIC device.cpp numbers.cpp reference.cpp runtime.cpp)
target_link_libraries(attn_reference PUBLIC attn PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(attn_reference PRIVATE -fopenmp-simd)
if(ATTN_WITH_CUDA)
  target_compile_definitions(attn_reference PRIVATE ATTN_VERIFY_CUDA)
  target_link_libraries(attn_reference PRIVATE CUDA::cudart_static)
endif()

if(NOT ATTN_BUILD_TESTS AND NOT ATTN_BUILD_CLI)
  return()
endif()

# Builds cases, runs them and compares their results. The tests and the command share it.
add_library(attn_verify STATIC
  case.cpp kernels.cpp kv_store.cpp ladder.cpp layer.cpp masks.cpp normal_pool.cpp packed_rows.cpp
  picture.cpp placement.cpp random_case.cpp select/indexer.cpp select/reference.cpp
  select/ladder.cpp supervise.cpp target.cpp tensor.cpp util.cpp verify.cpp)
target_link_libraries(attn_verify PUBLIC attn_reference Threads::Threads)
# Its time goes to the reference, so it is built to compile quickly.
set_source_files_properties(case.cpp kernels.cpp ladder.cpp picture.cpp random_case.cpp
                            select/ladder.cpp supervise.cpp PROPERTIES COMPILE_OPTIONS -O0)
target_compile_options(attn_verify PRIVATE -O1)

# The same for the gated delta rule.
add_library(attn_verify_recur STATIC
  recur/case.cpp recur/ladder.cpp recur/layer.cpp recur/reference.cpp recur/slots.cpp recur/verdict.cpp
  recur/sample.cpp)
target_link_libraries(attn_verify_recur PUBLIC attn_verify)
set_source_files_properties(recur/case.cpp recur/ladder.cpp recur/layer.cpp
                            PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(recur/sample.cpp recur/slots.cpp recur/verdict.cpp PROPERTIES COMPILE_OPTIONS -O1)
set_source_files_properties(recur/reference.cpp PROPERTIES COMPILE_OPTIONS -fopenmp-simd)

# Reruns a capture and judges it. The tests and `attn replay` share it.
add_library(attn_replay STATIC replay_arguments.cpp replay_audit.cpp replay_buffers.cpp
            recur/replay.cpp recur/replay_audit.cpp select/replay.cpp)
target_link_libraries(attn_replay PUBLIC attn_formats attn_verify attn_verify_recur)
target_compile_options(attn_replay PRIVATE -O1)
