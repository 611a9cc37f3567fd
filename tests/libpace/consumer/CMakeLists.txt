# A project that finds an installed libpace through pkg-config.
cmake_minimum_required(VERSION 3.16)
project(consumer C)

find_package(PkgConfig REQUIRED)
pkg_check_modules(PACE REQUIRED IMPORTED_TARGET pace)

add_executable(evaluate ../../../examples/evaluate.c)
target_link_libraries(evaluate PRIVATE PkgConfig::PACE)
