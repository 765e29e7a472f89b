# The library as a user receives it.
add_test(NAME exports COMMAND ${CMAKE_COMMAND} -E env NM=${CMAKE_NM} READELF=${CMAKE_READELF}
         ${CMAKE_CURRENT_SOURCE_DIR}/exports.sh $<TARGET_FILE:attn>
         ${PROJECT_SOURCE_DIR}/include/attn/attn.h)

foreach(finder cmake pkg-config)
  add_test(NAME install_${finder} COMMAND ${CMAKE_COMMAND} -E env CMAKE=${CMAKE_COMMAND}
           CC=${CMAKE_C_COMPILER} CMAKE_GENERATOR=${CMAKE_GENERATOR}
           ${CMAKE_CURRENT_SOURCE_DIR}/install.sh ${PROJECT_BINARY_DIR} ${finder})
  # An install writes its manifest into the build folder.
  set_tests_properties(install_${finder} PROPERTIES SKIP_RETURN_CODE 77 RESOURCE_LOCK install)
endforeach()
