// Reads every cache line of a buffer, as `streams` interleaved runs.
#include <stddef.h>
#include <stdint.h>

uint64_t read_all(const char* buffer, size_t bytes, int streams) {
  const size_t run = bytes / streams;
  uint64_t total = 0;
  for (size_t offset = 0; offset < run; offset += 64) {
    for (int stream = 0; stream < streams; ++stream) {
      const char* line = buffer + stream * run + offset;
      __builtin_prefetch(line + 1024, 0, 2);
      total += *(const uint64_t*)line;
    }
  }
  return total;
}
