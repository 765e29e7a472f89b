# Settings for every target: the library, the command, the tests and the examples.

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_program(ATTN_CCACHE ccache)
foreach(language C CXX CUDA)
  if(ATTN_CCACHE AND NOT DEFINED CMAKE_${language}_COMPILER_LAUNCHER)
    set(CMAKE_${language}_COMPILER_LAUNCHER ${ATTN_CCACHE})
  endif()
endforeach()
foreach(language CXX CUDA)
  set(CMAKE_${language}_STANDARD 20)
  set(CMAKE_${language}_STANDARD_REQUIRED ON)
  set(CMAKE_${language}_EXTENSIONS OFF)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

# Leaving fields of a struct zero is how the API asks for defaults.
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
if(ATTN_WERROR)
  # nvcc's own -Werror would also stop at ptxas's reports of spills, which cost only speed.
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Werror>"
                      "$<$<COMPILE_LANGUAGE:CUDA>:-Xcudafe=--promote_warnings;-Xcompiler=-Werror>")
endif()
include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include
                    ${PROJECT_BINARY_DIR}/generated)

# A build folder can be copied to another machine: programs find libattn.so relative to themselves,
# and bring their own C++ runtime, less its unused parts, some of which would need libdl.
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
add_link_options("$<$<LINK_LANGUAGE:CXX,CUDA>:-static-libstdc++;-static-libgcc>"
                 LINKER:--as-needed LINKER:--gc-sections)

find_package(Threads REQUIRED)
