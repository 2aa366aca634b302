// Memory straight from the OS, which costs nothing until it is written.
#pragma once

#include <cstddef>
#include <memory>

namespace seedspec {

size_t os_page_bytes();

// Zeroed address space. Throws std::bad_alloc if there is none.
class Mapping {
 public:
  Mapping(size_t bytes, bool huge_pages);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

  // Gives a range of whole OS pages back. Its contents are lost.
  void discard(size_t offset, size_t bytes);

 private:
  std::byte* data_;
  size_t size_;
};

// Lays weights end to end, so that small matrices get huge pages too.
class Arena {
 public:
  static constexpr size_t kUsualChunkBytes = size_t{256} << 20;

  // It maps that much at a time. A chunk goes back to the OS once nothing in it is in use.
  explicit Arena(size_t chunk_bytes) : chunk_bytes_(chunk_bytes) {}

  // How much of a chunk an allocation takes.
  static size_t footprint(size_t bytes);

  // Zeroed, aligned to a cache line, and free to outlive the arena.
  std::shared_ptr<std::byte> allocate(size_t bytes);

 private:
  size_t chunk_bytes_;
  std::shared_ptr<Mapping> chunk_;
  size_t used_ = 0;
};

}  // namespace seedspec
