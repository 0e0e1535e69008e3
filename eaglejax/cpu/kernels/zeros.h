// Zeros that take no memory until they are written.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>

namespace eaglejax {

// Linux gives back the whole pages of a heap block, and supplies zeroed ones on their next use.
inline void clear_lazily(char* bytes, size_t size) {
#ifdef __linux__
  size_t page = sysconf(_SC_PAGESIZE), before = -uintptr_t(bytes) % page;
  size_t whole = size > before ? (size - before) / page * page : 0;
  if (whole > 0 && madvise(bytes + before, whole, MADV_DONTNEED) == 0) {
    std::memset(bytes, 0, before);
    bytes += before + whole, size -= before + whole;
  }
#endif
  std::memset(bytes, 0, size);
}

}  // namespace eaglejax
