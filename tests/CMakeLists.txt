find_package(cmocka REQUIRED)

# The programs link a copy of cmocka that lies beside them, so that they run on another machine.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
get_target_property(configurations cmocka::cmocka IMPORTED_CONFIGURATIONS)
foreach(configuration IN LISTS configurations)
  get_target_property(library cmocka::cmocka IMPORTED_LOCATION_${configuration})
  get_target_property(soname cmocka::cmocka IMPORTED_SONAME_${configuration})
  if(soname)
    set(copy ${PROJECT_BINARY_DIR}/${soname})
    file(COPY_FILE ${library} ${copy} ONLY_IF_DIFFERENT)
    set_target_properties(cmocka::cmocka PROPERTIES IMPORTED_LOCATION_${configuration} ${copy})
  endif()
endforeach()

add_subdirectory(contract)
add_subdirectory(core)
add_subdirectory(portable)
add_subdirectory(schedule)
