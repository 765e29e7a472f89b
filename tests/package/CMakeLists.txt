# The library as a user receives it.
add_test(NAME exports COMMAND ${CMAKE_COMMAND} -E env NM=${CMAKE_NM} READELF=${CMAKE_READELF}
         ${CMAKE_CURRENT_SOURCE_DIR}/exports.sh $<TARGET_FILE:attn>
         ${PROJECT_SOURCE_DIR}/include/attn/attn.h)

set(linkages shared)
if(ATTN_BUILD_STATIC)
  list(APPEND linkages static)
  add_test(NAME static_symbols COMMAND ${CMAKE_COMMAND} -E env NM=${CMAKE_NM}
           ${CMAKE_CURRENT_SOURCE_DIR}/static_symbols.sh $<TARGET_FILE:attn_static>
           $<TARGET_FILE:attn>)
  add_executable(test_own_runtime own_runtime.cpp)
  target_link_libraries(test_own_runtime PRIVATE attn::attn_static)
  add_test(NAME own_runtime COMMAND test_own_runtime)
endif()

foreach(linkage IN LISTS linkages)
  foreach(finder cmake pkg-config)
    set(name install_${linkage}_${finder})
    add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E env CMAKE=${CMAKE_COMMAND}
             CC=${CMAKE_C_COMPILER} CMAKE_GENERATOR=${CMAKE_GENERATOR}
             ${CMAKE_CURRENT_SOURCE_DIR}/install.sh ${PROJECT_BINARY_DIR} ${finder} ${linkage})
    # An install writes its manifest into the build folder.
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 RESOURCE_LOCK install)
  endforeach()
endforeach()

add_test(NAME cuda_by_driver COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/cuda_by_driver.sh
         ${PROJECT_SOURCE_DIR})
