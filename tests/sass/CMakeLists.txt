if(TARGET attn_sm90)
  find_program(ATTN_CUOBJDUMP cuobjdump HINTS ${CUDAToolkit_BIN_DIR} REQUIRED)
  add_test(NAME sass
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${ATTN_CUOBJDUMP}
                   "$<FILTER:$<TARGET_OBJECTS:attn_sm90>,INCLUDE,/decode_|/select/>"
           COMMAND_EXPAND_LISTS)
endif()
