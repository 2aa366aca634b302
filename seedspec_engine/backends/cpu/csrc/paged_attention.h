// Attention over a step's rows: their writes to the KV pool, and their queries as threads' tasks.
#pragma once

#include <memory>
#include <vector>

#include "kv_pool.h"
#include "program.h"
#include "row.h"

namespace seedspec {

// Where a layer's keys and values are kept. See models/kv_groups.py.
struct Place {
  int group;
  int layer;  // within the group's pages
};

class PagedAttention {
 public:
  // It makes a KV pool, unless it is given one to share, which must be like the one it would make.
  PagedAttention(const Program& program, DType weight_type, int num_pages,
                 std::vector<Place> places, std::shared_ptr<KvPool> shared, const Kernels& kernels,
                 ThreadPool& pool);

  const std::shared_ptr<KvPool>& kv() const { return kv_; }
  int num_groups() const { return num_groups_; }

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

  // Returns the page of a block table in which a layer keeps `position`.
  int32_t page_of(const int32_t* block_table, int position, int layer) const {
    return block_table[int64_t{position / kLanes} * num_groups_ + places_[layer].group];
  }

  const Heads heads_;
  const std::vector<Place> places_;  // by layer
  const int num_groups_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  std::shared_ptr<KvPool> kv_;

  std::vector<const Run*> leaves_;
  std::vector<QueryTile> tiles_;
  std::vector<size_t> task_starts_;  // each task's first tile, and then the number of tiles
  std::vector<std::vector<float>> scratch_;  // by thread
};

}  // namespace seedspec
