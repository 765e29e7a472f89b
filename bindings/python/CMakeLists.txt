# The Python package. It can be imported from python/ in the build folder, and the install
# component "python" is the wheel's compiled part.

cmake_minimum_required(VERSION 3.26)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.SABIModule)
find_package(SWIG 4.3 REQUIRED)
find_path(ATTN_DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)

set(package ${PROJECT_BINARY_DIR}/python/libattn)
set(swig_folder ${PROJECT_SOURCE_DIR}/bindings/swig)
file(GLOB_RECURSE python_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/libattn
     libattn/*.py)
foreach(name IN LISTS python_sources)
  cmake_path(GET name PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/libattn/${name} ${package}/${name} SYMBOLIC)
endforeach()

add_custom_command(
  OUTPUT wrapper.cpp ${package}/_capi.py
  COMMAND ${SWIG_EXECUTABLE} -c++ -python -Werror -DSWIGWORDSIZE64 -interface _native
          -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include -outdir ${package}
          -o wrapper.cpp ${swig_folder}/python.i
  DEPENDS ${swig_folder}/python.i ${swig_folder}/attn.i native/handles.h
          ${PROJECT_SOURCE_DIR}/include/attn/attn.h
  VERBATIM)
set_source_files_properties(wrapper.cpp PROPERTIES COMPILE_OPTIONS -w)

Python_add_library(attn_python MODULE USE_SABI 3.10 WITH_SOABI wrapper.cpp native/arguments.cpp
                   native/backend.cpp native/cache.cpp native/recur.cpp native/select.cpp
                   native/source.cpp native/step.cpp native/tensor.cpp native/workspace.cpp native/write.cpp)
target_include_directories(attn_python SYSTEM PRIVATE ${ATTN_DLPACK_INCLUDE_DIR})
target_link_libraries(attn_python PRIVATE attn)
target_link_options(attn_python PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(attn_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package}
                      INSTALL_RPATH $ORIGIN)

set(in_wheel DESTINATION libattn COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS attn_python LIBRARY ${in_wheel})
install(PROGRAMS $<TARGET_FILE:attn> RENAME $<TARGET_SONAME_FILE_NAME:attn> ${in_wheel})
install(FILES ${package}/_capi.py ${in_wheel})
if(TARGET attn_hip)
  add_dependencies(attn_python attn_hip)
  install(TARGETS attn_hip LIBRARY ${in_wheel})
endif()
# conda's compiler adds an rpath into its own prefix, which a wheel must not keep.
install(CODE [[
  set(folder "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/libattn")
  file(RPATH_SET FILE "${folder}/$<TARGET_FILE_NAME:attn_python>" NEW_RPATH "$ORIGIN")
  file(RPATH_REMOVE FILE "${folder}/$<TARGET_SONAME_FILE_NAME:attn>")]]
  COMPONENT python EXCLUDE_FROM_ALL)
