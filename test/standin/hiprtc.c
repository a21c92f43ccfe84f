// libhiprtc. As the real one does, it leaves the work to libamd_comgr.

#include <stdlib.h>
#include <string.h>

int standin_compile(const char* source, const char* arch, char** output, size_t* size);

enum { COMPILATION_FAILED = 6 };

typedef struct {
  char *source, *output;  // the output is the code, or else the log
  size_t size;
} Program;

int hiprtcVersion(int* major, int* minor) { return *major = 9, *minor = 0; }

const char* hiprtcGetErrorString(int status) { return "HIPRTC_ERROR_COMPILATION"; }

int hiprtcCreateProgram(Program** program, const char* source) {
  *program = calloc(1, sizeof(Program));
  (*program)->source = strdup(source);
  return 0;
}

int hiprtcCompileProgram(Program* program, int count, const char** options) {
  const char prefix[] = "--offload-arch=", *arch = "";
  for (int i = 0; i < count; ++i)
    if (!strncmp(options[i], prefix, strlen(prefix))) arch = options[i] + strlen(prefix);
  const int status = standin_compile(program->source, arch, &program->output, &program->size);
  return status ? COMPILATION_FAILED : 0;
}

int hiprtcGetCodeSize(Program* program, size_t* size) { return *size = program->size, 0; }

int hiprtcGetCode(Program* program, char* code) {
  return memcpy(code, program->output, program->size), 0;
}

int hiprtcGetProgramLogSize(Program* p, size_t* size) { return hiprtcGetCodeSize(p, size); }

int hiprtcGetProgramLog(Program* program, char* log) { return hiprtcGetCode(program, log); }

int hiprtcDestroyProgram(Program** program) {
  free((*program)->source), free((*program)->output), free(*program);
  return 0;
}
