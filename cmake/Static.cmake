# libattn_static.a: what libattn.so holds, as one object that defines only the header's functions.
# Its C++ and CUDA runtimes are inside, so it suits a program of any compiler, or with its own.

get_property(parts GLOBAL PROPERTY ATTN_OBJECT_LIBRARIES)
list(TRANSFORM parts REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
set(runtimes -Wl,-Bstatic -lstdc++ -lgcc)
if(ATTN_WITH_CUDA)
  list(PREPEND runtimes $<TARGET_FILE:CUDA::cudart_static>)
endif()

set(joined ${PROJECT_BINARY_DIR}/attn_static.o)
set(hide ${CMAKE_CURRENT_LIST_DIR}/HideSymbols.cmake)
add_custom_command(
  OUTPUT ${joined}
  # Left in their groups, our copies of templates would give way to a program's.
  COMMAND ${CMAKE_CXX_COMPILER} -r -nostdlib -Wl,--force-group-allocation -o ${joined} ${objects}
          ${runtimes}
  COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DOBJCOPY=${CMAKE_OBJCOPY} -DFILE=${joined} -P ${hide}
  DEPENDS ${parts} ${objects} ${hide}
  COMMAND_EXPAND_LISTS VERBATIM)

set(ATTN_SYSTEM_LIBRARIES m pthread dl rt)
add_library(attn_static STATIC ${joined})
add_library(attn::attn_static ALIAS attn_static)
target_include_directories(attn_static INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                 $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(attn_static INTERFACE ${ATTN_SYSTEM_LIBRARIES})
set_target_properties(attn_static PROPERTIES LINKER_LANGUAGE C)
