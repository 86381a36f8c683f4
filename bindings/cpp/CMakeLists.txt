# Builds the example and the test against an installed libengine, as a user's project would.
cmake_minimum_required(VERSION 3.16)
project(libengine_example CXX)
set(CMAKE_CXX_STANDARD 17)
find_package(libengine 0.1 REQUIRED)

add_executable(example example.cpp)
target_link_libraries(example libengine::engine)

if(TARGET libengine::engine_static)
  add_executable(example_static example.cpp)
  target_link_libraries(example_static libengine::engine_static)

  foreach(test wrapper_test controls_test)
    add_executable(${test} ${test}.cpp)
    target_link_libraries(${test} libengine::engine)
    # Warnings are hidden in the headers of an imported target.
    set_target_properties(${test} PROPERTIES NO_SYSTEM_FROM_IMPORTED TRUE)
    target_compile_options(${test} PRIVATE -Wall -Wextra -Wconversion -Wshadow -pedantic -Werror -fsanitize=address)
    target_link_options(${test} PRIVATE -fsanitize=address)
  endforeach()
endif()
