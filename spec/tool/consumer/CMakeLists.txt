# A project that uses an installed Tycho, found in both supported ways.
cmake_minimum_required(VERSION 3.18)
project(consumer C)

find_package(tycho 0.1 REQUIRED)
add_executable(with_cmake consumer.c)
target_link_libraries(with_cmake PRIVATE tycho::tycho)

find_package(PkgConfig REQUIRED)
pkg_check_modules(TYCHO REQUIRED IMPORTED_TARGET tycho)
add_executable(with_pkg_config consumer.c)
target_link_libraries(with_pkg_config PRIVATE PkgConfig::TYCHO)
