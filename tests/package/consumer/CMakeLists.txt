cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES C)

set(LIBRARY attn::attn CACHE STRING "attn::attn or attn::attn_static")
find_package(attn 0.1 REQUIRED)
add_executable(consumer consumer.c)
target_link_libraries(consumer PRIVATE ${LIBRARY})
