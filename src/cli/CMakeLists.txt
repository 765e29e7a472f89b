# The attn command.
find_package(nlohmann_json 3.10 REQUIRED)
find_package(CLI11 2.3 REQUIRED)
include(CheckIncludeFileCXX)
check_include_file_cxx(format ATTN_HAS_STD_FORMAT)
if(NOT ATTN_HAS_STD_FORMAT)
  message(FATAL_ERROR "The attn command needs <format>, which GCC has from version 13. "
                      "-DATTN_BUILD_CLI=OFF builds the library without the command.")
endif()

set(bench ${PROJECT_SOURCE_DIR}/bench)
foreach(table cards.csv targets.csv workloads.json)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${bench}/${table})
  file(READ ${bench}/${table} ${table})
endforeach()
configure_file(bench/tables.h.in ${PROJECT_BINARY_DIR}/generated/src/cli/bench/tables.h @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS explain/known_models.json)
file(READ explain/known_models.json ATTN_KNOWN_MODELS_JSON)
configure_file(explain/known_models.h.in
               ${PROJECT_BINARY_DIR}/generated/src/cli/explain/known_models.h @ONLY)

add_executable(attn_cli
  check.cpp command_line.cpp info.cpp json.cpp library.cpp main.cpp text.cpp
  bench/bench.cpp bench/compare.cpp bench/csv.cpp bench/first_call.cpp bench/measure.cpp
  bench/model.cpp bench/report.cpp bench/targets.cpp bench/timing.cpp bench/workload.cpp
  bench/workload_file.cpp bench/operation_rows.cpp bench/row_plan.cpp
  bench/attention_model.cpp bench/recur_model.cpp bench/select_model.cpp
  explain/choice.cpp explain/explain.cpp explain/indexer.cpp explain/linear_layers.cpp
  explain/matrix.cpp explain/model_config.cpp explain/model_keys.cpp explain/plan_flags.cpp
  replay/operations.cpp replay/recur.cpp replay/replay.cpp replay/select.cpp replay/show.cpp
  tune/search.cpp tune/tune.cpp)
target_link_libraries(attn_cli PRIVATE attn attn_formats attn_replay attn_verify_recur CLI11::CLI11
                                       nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(attn_cli PROPERTIES OUTPUT_NAME attn LINKER_LANGUAGE CXX
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                      BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN;$ORIGIN/${bin_to_lib}")
if(ATTN_WITH_CUDA)
  target_sources(attn_cli PRIVATE bench/cuda_tools.cu)
  target_compile_definitions(attn_cli PRIVATE ATTN_CLI_CUDA)
  target_link_libraries(attn_cli PRIVATE CUDA::cudart_static)
endif()
install(TARGETS attn_cli)
