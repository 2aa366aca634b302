#include "paged_attention.h"

#include <algorithm>

#include "exact_math.h"

namespace seedspec {

PagedAttention::PagedAttention(const Program& program, DType weight_type, int num_pages,
                               const Kernels& kernels, ThreadPool& pool)
    : heads_(program.heads),
      kernels_(kernels),
      pool_(pool),
      kv_(KvLayout(weight_type, program.num_kv_layers, heads_.num_kv_heads, heads_.head_dim),
          num_pages),
      scratch_(pool.size()) {}

// A segment's tiles for one KV head, its leaves' included, read the same keys and values. So
// they follow each other in one task, as far as that leaves enough tasks for the threads.
void PagedAttention::plan(const std::vector<Row>& rows) {
  constexpr int kTasksPerThread = 4;
  const int num_rows = static_cast<int>(rows.size());
  const int group = heads_.num_heads / heads_.num_kv_heads;
  const int per_task = std::clamp(
      num_rows * heads_.num_heads / kMaxQueries / (kTasksPerThread * pool_.size()), 1, 32);
  tiles_.clear();
  task_starts_.clear();
  for (int begin = 0, row = 0; begin < num_rows; begin = row) {
    for (int head = 0; head < heads_.num_kv_heads; ++head) {
      int count = 0;
      for (row = begin; row < num_rows && rows[row].run->segment == rows[begin].run->segment;) {
        const int length = rows[row].run->end() - rows[row].position;
        for (int first = 0; first < length * group; first += kMaxQueries) {
          if (count++ % per_task == 0) task_starts_.push_back(tiles_.size());
          tiles_.push_back({row, head, first, std::min(kMaxQueries, length * group - first)});
        }
        row += length;
      }
    }
  }
  task_starts_.push_back(tiles_.size());

  leaves_.clear();
  int longest = 0;
  for (const Row& row : rows) {
    if (!row.run->leaf_table.empty()) leaves_.push_back(row.run);
    longest = std::max(longest, row.position + 1);
  }
  for (std::vector<float>& scratch : scratch_) {
    scratch.resize(std::max(scratch.size(), attention_scratch_size(heads_.head_dim, longest)));
  }
}

void PagedAttention::write(const Row& row, int layer, const float* keys,
                           const float* values) const {
  kv_.write(row.run->block_table()[row.position / kLanes], row.position % kLanes, layer, keys,
            values);
}

void PagedAttention::fill_leaf_pages(int layer) {
  pool_.run(static_cast<int>(leaves_.size()), [&](int leaf, int) {
    const Run& run = *leaves_[leaf];
    kv_.copy(run.segment->slot->block_table()[run.first / kLanes], run.leaf_table.back(), layer,
             run.first % kLanes);
  });
}

void PagedAttention::attend(const op::Attend& op, const std::vector<Row>& rows,
                            const Rows& queries) {
  const int group = heads_.num_heads / heads_.num_kv_heads;
  pool_.run(static_cast<int>(task_starts_.size()) - 1, [&](int task, int thread) {
    Attention job{};
    job.type = kv_.layout().type;
    job.head_dim = heads_.head_dim;
    job.scale = op.scale;
    job.page_bytes = kv_.layout().page_bytes;
    job.scratch = scratch_[thread].data();
    for (size_t index = task_starts_[task]; index < task_starts_[task + 1]; ++index) {
      const QueryTile& tile = tiles_[index];
      job.first_block = kv_.block(0, op.layer, tile.kv_head);
      job.block_table = rows[tile.first_row].run->block_table();
      job.num_queries = tile.count;
      for (int q = 0; q < tile.count; ++q) {
        const int row = tile.first_row + (tile.first + q) / group;
        const int head = tile.kv_head * group + (tile.first + q) % group;
        job.queries[q] = queries[row] + head * heads_.head_dim;
        job.lengths[q] = rows[row].position + 1;
        job.starts[q] = op.window ? std::max(job.lengths[q] - op.window, 0) : 0;
        job.sinks[q] = op.sinks.empty() ? -kInfinity : op.sinks[head];
      }
      kernels_.attend(job);
    }
  });
}

}  // namespace seedspec
