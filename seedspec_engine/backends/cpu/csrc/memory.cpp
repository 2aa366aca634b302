#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

// AddressSanitizer guards only what malloc gives, so a build with it puts guards of its own after
// each mapping and each allocation from an arena.
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
constexpr size_t kGuardBytes = 4096;
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
constexpr size_t kGuardBytes = 0;
#endif

namespace seedspec {

size_t os_page_bytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

Mapping::Mapping(size_t bytes, [[maybe_unused]] bool huge_pages) : size_(bytes) {
  void* address = mmap(nullptr, bytes + kGuardBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<std::byte*>(address);
  ASAN_POISON_MEMORY_REGION(data_ + size_, kGuardBytes);
#ifdef MADV_HUGEPAGE
  madvise(address, bytes, huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
}

Mapping::~Mapping() {
  ASAN_UNPOISON_MEMORY_REGION(data_, size_ + kGuardBytes);
  munmap(data_, size_ + kGuardBytes);
}

void Mapping::discard(size_t offset, size_t bytes) {
  madvise(data_ + offset, bytes, MADV_DONTNEED);
}

size_t Arena::footprint(size_t bytes) { return (bytes + 63) / 64 * 64 + kGuardBytes; }

std::shared_ptr<std::byte> Arena::allocate(size_t bytes) {
  bytes = footprint(bytes);
  if (!chunk_ || used_ + bytes > chunk_->size()) {
    chunk_ = std::make_shared<Mapping>(std::max(bytes, chunk_bytes_), /*huge_pages=*/true);
    used_ = 0;
  }
  used_ += bytes;
  ASAN_POISON_MEMORY_REGION(chunk_->data() + used_ - kGuardBytes, kGuardBytes);
  return {chunk_, chunk_->data() + used_ - bytes};
}

}  // namespace seedspec
