#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

namespace seedspec {

size_t os_page_bytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

Mapping::Mapping(size_t bytes, [[maybe_unused]] bool huge_pages) : size_(bytes) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<std::byte*>(address);
#ifdef MADV_HUGEPAGE
  madvise(address, bytes, huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
}

Mapping::~Mapping() { munmap(data_, size_); }

void Mapping::discard(size_t offset, size_t bytes) {
  madvise(data_ + offset, bytes, MADV_DONTNEED);
}

std::shared_ptr<std::byte> Arena::allocate(size_t bytes) {
  constexpr size_t kChunkBytes = size_t{256} << 20;
  bytes = (bytes + 63) / 64 * 64;
  if (!chunk_ || used_ + bytes > chunk_->size()) {
    chunk_ = std::make_shared<Mapping>(std::max(bytes, kChunkBytes), /*huge_pages=*/true);
    used_ = 0;
  }
  used_ += bytes;
  return {chunk_, chunk_->data() + used_ - bytes};
}

}  // namespace seedspec
