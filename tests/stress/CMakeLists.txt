add_executable(attn_stress differential_test.cpp recur_differential_test.cpp scale_test.cpp
               select_differential_test.cpp soak_test.cpp)
target_link_libraries(attn_stress PRIVATE attn_test_runner attn_verify_recur ${CMAKE_DL_LIBS})
add_test(NAME stress COMMAND attn_stress)
