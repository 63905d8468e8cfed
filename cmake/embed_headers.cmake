# Writes OUTPUT, a C++ file that holds every device header under ROOT/kernels and their digest.
file(GLOB_RECURSE headers RELATIVE "${ROOT}" "${ROOT}/kernels/*.h" "${ROOT}/kernels/*.cuh")
foreach(header IN LISTS headers)
  file(READ "${ROOT}/${header}" text)
  string(APPEND names "\"${header}\",\n")
  string(APPEND texts "R\"foveate(${text})foveate\",\n")
endforeach()
string(SHA256 digest "${names}${texts}")
file(WRITE "${OUTPUT}" "#include \"src/jit/headers.h\"
constexpr const char* kNames[] = {\n${names}};
constexpr const char* kTexts[] = {\n${texts}};
foveate::jit::Headers foveate::jit::embedded_headers() { return {kNames, kTexts, \"${digest}\"}; }
")
