#include "model.h"

#include "require.h"

namespace seedspec {

void Model::validate() const {
  const int hidden = shape.hidden_size;
  const auto check_matrix = [&](const Matrix& matrix, int outputs, int inputs) {
    require(matrix.type() == shape.type, "a matrix is not of the model's dtype");
    require(matrix.outputs() == outputs && matrix.inputs() == inputs,
            "a matrix has the wrong shape");
  };
  const auto check_norm = [&](const Norm& norm) {
    require(norm.has_size(hidden), "a norm has the wrong size");
  };

  require(shape.num_heads > 0 && shape.num_kv_heads > 0 && shape.head_dim > 0 &&
              shape.num_heads % shape.num_kv_heads == 0,
          "the heads do not divide into groups");
  require(shape.vocab_size > 0 && shape.vocab_size <= embedding.outputs(),
          "the vocabulary is larger than the embedding");
  require(!rope || rope->head_dim() == shape.head_dim, "rope does not cover a head");
  require(!layers.empty(), "the model has no layers");
  check_matrix(embedding, embedding.outputs(), hidden);
  check_matrix(head, embedding.outputs(), hidden);
  if (positions) check_matrix(*positions, positions->outputs(), hidden);
  check_norm(final_norm);
  for (const Layer& layer : layers) {
    check_norm(layer.attention_norm);
    check_matrix(layer.qkv, shape.qkv_size(), hidden);
    const size_t head_norm = layer.query_norm.weight.empty() ? 0 : shape.head_dim;
    require(layer.query_norm.has_size(head_norm) && layer.key_norm.has_size(head_norm),
            "a head's norm has the wrong size");
    require(layer.window >= 0, "a window is negative");
    check_matrix(layer.attention_out, hidden, shape.query_size());
    check_norm(layer.mlp_norm);
    check_matrix(layer.mlp_in, shape.mlp_in_size(), hidden);
    check_matrix(layer.mlp_out, hidden, shape.mlp_size);
  }
}

}  // namespace seedspec
