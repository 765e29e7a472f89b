# Installs the header, the libraries, a CMake package and pkg-config files. All of them
# find one another by relative paths, so the installed tree may be moved.

include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/attn)
set(pkgconfig_folder ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)

install(DIRECTORY include/attn TYPE INCLUDE)
install(TARGETS attn EXPORT attn)
install(EXPORT attn NAMESPACE attn:: FILE attnConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(attnConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/attnConfigVersion.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH ATTN_PC_INCLUDEDIR ${pkgconfig_folder} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
function(attn_install_pkgconfig name)
  list(JOIN ARGN " -l" ATTN_PC_LIBRARIES)
  configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/attn.pc.in ${name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()
attn_install_pkgconfig(attn attn)

if(ATTN_BUILD_STATIC)
  install(TARGETS attn_static EXPORT attn)
  attn_install_pkgconfig(attn-static attn_static ${ATTN_SYSTEM_LIBRARIES})
endif()

if(TARGET attn_cli)
  get_target_property(rpath attn_cli INSTALL_RPATH)
  list(JOIN rpath : rpath)
  # Setting the rpath again drops the one that conda's compiler adds to it.
  install(CODE "
    set(folder \"${CMAKE_INSTALL_BINDIR}\")
    cmake_path(ABSOLUTE_PATH folder BASE_DIRECTORY \"\${CMAKE_INSTALL_PREFIX}\")
    file(RPATH_SET FILE \"\$ENV{DESTDIR}\${folder}/attn\" NEW_RPATH \"${rpath}\")")
endif()
