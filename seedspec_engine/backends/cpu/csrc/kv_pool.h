// Storage for keys and values. Python decides which sequence gets which page.
#pragma once

#include "kernels.h"
#include "memory.h"

namespace seedspec {

// A page holds kLanes tokens of one group of layers, as [layer][kv head] blocks (see `Attention`).
// It is one run of whole OS pages, so that it can be given back by itself.
struct KvLayout {
  KvLayout(DType weight_type, int num_layers, int num_kv_heads, int head_dim);

  bool operator==(const KvLayout& other) const;

  DType type;  // bf16 for bf16 or int8 weights, else fp32
  int num_layers, num_kv_heads, head_dim;
  size_t block_bytes, page_bytes;
};

class KvPool {
 public:
  KvPool(const KvLayout& layout, int num_pages);

  const KvLayout& layout() const { return layout_; }
  int num_pages() const { return num_pages_; }

  std::byte* block(int page, int layer, int head) const {
    return memory_.data() + page * layout_.page_bytes +
           (static_cast<size_t>(layer) * layout_.num_kv_heads + head) * layout_.block_bytes;
  }

  // Stores one token's keys and values, each [kv heads, head_dim].
  void write(int page, int slot, int layer, const float* keys, const float* values) const;

  // Copies the keys and values of a page's first `slots` tokens.
  void copy(int from_page, int to_page, int layer, int slots) const;

  // Gives a page's memory back to the OS. The page can be used again.
  void discard(int page);

 private:
  KvLayout layout_;
  int num_pages_;
  Mapping memory_;
};

}  // namespace seedspec
