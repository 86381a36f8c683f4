# Defines libengine::engine, the shared library, and on Linux libengine::engine_static.
if(TARGET libengine::engine)
  return()
endif()
get_filename_component(_libengine_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(libengine::engine SHARED IMPORTED)
set_target_properties(libengine::engine PROPERTIES
  IMPORTED_LOCATION "${_libengine_prefix}/@SHARED@"
  IMPORTED_IMPLIB "${_libengine_prefix}/@LINKED@"
  INTERFACE_INCLUDE_DIRECTORIES "${_libengine_prefix}/include")

if(EXISTS "${_libengine_prefix}/lib/libengine.a")
  add_library(libengine::engine_static STATIC IMPORTED)
  set_target_properties(libengine::engine_static PROPERTIES
    IMPORTED_LOCATION "${_libengine_prefix}/lib/libengine.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_libengine_prefix}/include"
    INTERFACE_LINK_LIBRARIES "pthread;m;dl")
endif()
unset(_libengine_prefix)
