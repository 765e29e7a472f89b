# What programs that were built for an earlier release depend on.
foreach(check layout program abidiff)
  add_test(NAME abi_${check} COMMAND ${CMAKE_COMMAND} -E env CC=${CMAKE_C_COMPILER}
           ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${check} $<TARGET_FILE:attn>)
  set_tests_properties(abi_${check} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
