// Attention over a step's rows: their writes to the KV pool, and their queries as threads' tasks.
#pragma once

#include <vector>

#include "kv_pool.h"
#include "program.h"
#include "row.h"

namespace seedspec {

class PagedAttention {
 public:
  PagedAttention(const Program& program, DType weight_type, int num_pages, const Kernels& kernels,
                 ThreadPool& pool);

  KvPool& kv() { return kv_; }

  // Lists the tasks for these rows, which the other functions must then be given.
  void plan(const std::vector<Row>& rows);

  // Stores one row's keys and values. Any thread may call it.
  void write(const Row& row, int layer, const float* keys, const float* values) const;

  // Fills the leaves' pages with the tokens before them, once every row has been written.
  void fill_leaf_pages(int layer);

  // Replaces each query in `queries` with its result.
  void attend(const op::Attend& op, const std::vector<Row>& rows, const Rows& queries);

 private:
  // Queries [first, first + count) of one KV head. A run's queries are numbered by row, and
  // within a row by the heads of the group.
  struct QueryTile {
    int first_row;  // the run's
    int kv_head;
    int first;
    int count;
  };

  const Heads heads_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  KvPool kv_;

  std::vector<const Run*> leaves_;
  std::vector<QueryTile> tiles_;
  std::vector<size_t> task_starts_;  // each task's first tile, and then the number of tiles
  std::vector<std::vector<float>> scratch_;  // by thread
};

}  // namespace seedspec
