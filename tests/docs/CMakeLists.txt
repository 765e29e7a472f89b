add_test(NAME snippets COMMAND ${CMAKE_COMMAND} -E env CC=${CMAKE_C_COMPILER}
         ${CMAKE_CURRENT_SOURCE_DIR}/snippets.sh $<TARGET_FILE:attn>)
