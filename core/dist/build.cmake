# The MPI plug-in is a library of its own, so that Tycho runs without MPI and with any implementation of it.
get_target_property(own_sources tycho SOURCES)
list(FILTER own_sources EXCLUDE REGEX "mpi_plugin\\.c$")
set_property(TARGET tycho PROPERTY SOURCES ${own_sources})

find_package(MPI COMPONENTS C)
if(MPI_C_FOUND)
  include(GNUInstallDirs)
  add_library(tycho_mpi MODULE ${CMAKE_CURRENT_LIST_DIR}/mpi_plugin.c)
  target_include_directories(tycho_mpi PRIVATE ${PROJECT_SOURCE_DIR}/core ${PROJECT_SOURCE_DIR}/core/include)
  target_link_libraries(tycho_mpi PRIVATE MPI::MPI_C)
  set_target_properties(tycho_mpi PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS tycho_mpi LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
