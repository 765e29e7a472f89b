# The file formats. Of Flatbuffers they need the headers, and the compiler at build time.
option(ATTN_FLATBUFFERS "Use Flatbuffers, if found, for captures and tuning profiles" ON)
if(ATTN_FLATBUFFERS)
  find_program(ATTN_FLATC flatc)
  find_path(ATTN_FLATBUFFERS_INCLUDE_DIR flatbuffers/flatbuffers.h)
endif()
if(NOT (ATTN_FLATBUFFERS AND ATTN_FLATC AND ATTN_FLATBUFFERS_INCLUDE_DIR))
  if(ATTN_BUILD_CLI OR ATTN_BUILD_TESTS OR ATTN_BUILD_EXAMPLES)
    message(FATAL_ERROR "The attn command, the tests and the examples need flatc and Flatbuffers' "
                        "headers. For the library alone, turn off ATTN_BUILD_CLI, ATTN_BUILD_TESTS "
                        "and ATTN_BUILD_EXAMPLES.")
  endif()
  message(STATUS "libattn: no Flatbuffers, so no captures and no tuning profiles")
  return()
endif()

# Headers are made while configuring, since linters read a build folder that was never built.
set(folder ${PROJECT_BINARY_DIR}/generated/flatc)
foreach(name capture common profile recur_capture select_capture)
  set(schema ${CMAKE_CURRENT_SOURCE_DIR}/${name}.fbs)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${schema})
  execute_process(COMMAND ${ATTN_FLATC} --cpp --gen-object-api --reflect-names --scoped-enums
                          -o ${folder}/new ${schema} COMMAND_ERROR_IS_FATAL ANY)
  file(COPY_FILE ${folder}/new/${name}_generated.h ${folder}/${name}_generated.h ONLY_IF_DIFFERENT)
endforeach()

# The command and the tests link these objects too, since the library does not export them.
attn_host_sources(attn_formats capture.cpp common.cpp file.cpp profile.cpp recur_capture.cpp
                  select_capture.cpp)
target_include_directories(attn_formats SYSTEM PUBLIC ${folder} ${ATTN_FLATBUFFERS_INCLUDE_DIR})
