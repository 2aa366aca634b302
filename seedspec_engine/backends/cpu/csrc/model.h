// A decoder's shape and packed weights.
#pragma once

#include <optional>
#include <vector>

#include "matrix.h"
#include "rope.h"

namespace seedspec {

struct Shape {
  DType type;
  int vocab_size;  // the ids in use; the embedding and the head may be padded beyond it
  int hidden_size;
  int mlp_size;
  int num_heads;
  int num_kv_heads;
  int head_dim;
  Activation activation;
  bool layer_norm;  // as against RMS norm
  float norm_eps;

  int query_size() const { return num_heads * head_dim; }
  int kv_size() const { return num_kv_heads * head_dim; }
  int qkv_size() const { return query_size() + 2 * kv_size(); }
  int mlp_in_size() const { return (activation == Activation::kSiluGated ? 2 : 1) * mlp_size; }
};

struct Norm {
  std::vector<float> weight;
  std::vector<float> bias;  // may be empty

  bool has_size(size_t size) const {
    return weight.size() == size && (bias.empty() || bias.size() == size);
  }
};

struct Layer {
  Norm attention_norm;
  Matrix qkv;  // queries, then keys, then values
  Norm query_norm;  // RMS norms of each head, before rope; they may be empty
  Norm key_norm;
  int window;  // the most tokens that a query sees, itself included; 0 is all
  Matrix attention_out;
  Norm mlp_norm;
  Matrix mlp_in;  // when gated, the gate and then the up projection
  Matrix mlp_out;
};

struct Model {
  Shape shape;
  Matrix embedding;
  std::optional<Matrix> positions;
  std::optional<Rope> rope;
  std::vector<Layer> layers;
  Norm final_norm;
  Matrix head;

  // Throws std::invalid_argument unless every weight has the size that `shape` implies.
  void validate() const;
};

}  // namespace seedspec
