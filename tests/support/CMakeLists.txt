# The float64 reference and the device layer. The command and the examples use them too.
add_library(attn_test_support STATIC device.cpp numbers.cpp reference.cpp runtime.cpp)
target_link_libraries(attn_test_support PUBLIC attn PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(attn_test_support PRIVATE -fopenmp-simd)
if(ATTN_WITH_CUDA)
  target_compile_definitions(attn_test_support PRIVATE ATTN_TEST_CUDA)
  target_link_libraries(attn_test_support PRIVATE CUDA::cudart_static)
endif()
