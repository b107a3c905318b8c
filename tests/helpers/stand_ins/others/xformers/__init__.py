_has_cpp_library = True
