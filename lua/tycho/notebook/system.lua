---What the kernel takes from the C library.
return assert(require("tycho.support.foreign").open(
  { "libc.so.6" },
  [[
  int pipe2(int *, int);
  int dup(int);
  int dup2(int, int);
  long read(int, void *, size_t);
  long write(int, const void *, size_t);
  long readlink(const char *, char *, size_t);
  int gettimeofday(void *, void *);
  int getpid(void);
  int getppid(void);
  int getpgrp(void);
  int kill(int, int);
  void _exit(int);
]]
))
