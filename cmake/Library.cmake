# libattn.so, and the two functions through which each folder adds its sources to it.

list(JOIN ATTN_CUDA_BUILT ", " ATTN_CUDA_BUILT_CSV)
configure_file(${PROJECT_SOURCE_DIR}/src/base/build.h.in
               ${PROJECT_BINARY_DIR}/generated/src/base/build.h @ONLY)

add_library(attn SHARED)
add_library(attn::attn ALIAS attn)
target_include_directories(attn INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(attn PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(attn PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map
                    LINKER:--exclude-libs,ALL LINKER:-z,defs)
# A backend's threads run the library's code, so dlclose must not unload it.
target_link_options(attn PRIVATE LINKER:-z,nodelete)
set_target_properties(attn PROPERTIES LINKER_LANGUAGE CXX
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                      LINK_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/exports.map)
add_custom_command(TARGET attn POST_BUILD VERBATIM
                   COMMAND ${CMAKE_COMMAND} -DFILE=$<TARGET_FILE:attn>
                           -P ${CMAKE_CURRENT_LIST_DIR}/RemoveRpath.cmake)

# The library's host code with its internal symbols, for tests.
add_library(attn_host STATIC EXCLUDE_FROM_ALL)
target_link_libraries(attn_host INTERFACE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(attn_host PROPERTIES LINKER_LANGUAGE CXX)

# Puts an object library in both the shared library and the static one.
function(attn_add_objects target)
  target_sources(attn PRIVATE $<TARGET_OBJECTS:${target}>)
  set_property(GLOBAL APPEND PROPERTY ATTN_OBJECT_LIBRARIES ${target})
endfunction()

# attn_host_sources(<target> <file>...)
# Adds C++ that every build holds. <target> is a new object library, which may take more options.
function(attn_host_sources target)
  add_library(${target} OBJECT ${ARGN})
  attn_add_objects(${target})
  target_sources(attn_host PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

# attn_cuda_sources(<target> [SM90] <file>...)
# Adds files that need the CUDA toolkit, for every built architecture or with SM90 for sm_90a alone.
# In a build without those, it does nothing and there is no <target>.
function(attn_cuda_sources target)
  cmake_parse_arguments(PARSE_ARGV 1 arg SM90 "" "")
  if(NOT ATTN_WITH_CUDA OR (arg_SM90 AND NOT ATTN_WITH_SM90))
    return()
  endif()
  add_library(${target} OBJECT ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  if(arg_SM90)
    set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES 90a-real)
  endif()
  attn_add_objects(${target})
endfunction()

if(ATTN_WITH_CUDA)
  target_link_libraries(attn PRIVATE CUDA::cudart_static)
endif()
