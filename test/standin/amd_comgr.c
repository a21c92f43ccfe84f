// libamd_comgr. It compiles with `compiler.py`, and crashes for the chip in STANDIN_CRASHES_FOR.

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int standin_compile(const char* source, const char* arch, char** output, size_t* size) {
  const char* fatal = getenv("STANDIN_CRASHES_FOR");
  if (fatal && !strcmp(fatal, arch)) raise(SIGSEGV);

  FILE* text = tmpfile();
  fputs(source, text);
  fflush(text);
  char command[128];
  snprintf(command, sizeof command, "\"$STANDIN_PYTHON\" -m standin.compiler %.16s </dev/fd/%d",
           arch, fileno(text));
  FILE *compiler = popen(command, "r"), *collected = open_memstream(output, size);
  for (int byte; (byte = getc(compiler)) != EOF;) putc(byte, collected);
  fclose(collected);
  fclose(text);
  return pclose(compiler);
}
