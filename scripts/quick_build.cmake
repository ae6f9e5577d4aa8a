# The tests' engine comes with libraries that nothing here calls. Without optimization, they take half as long to build.
function(llamapy_hurry_unused_targets)
  foreach(target llama-common cpp-httplib)
    if(TARGET ${target})
      target_compile_options(${target} PRIVATE -O0)
    endif()
  endforeach()
endfunction()
cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL llamapy_hurry_unused_targets)
