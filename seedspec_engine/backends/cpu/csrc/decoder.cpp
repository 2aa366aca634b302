#include "decoder.h"

#include <algorithm>

#include "require.h"

namespace seedspec {
namespace {

Model validated(Model model, int threads, int num_pages) {
  require(threads > 0 && num_pages > 0, "a decoder needs a thread and a KV page");
  model.validate();
  return model;
}

}  // namespace

Decoder::Decoder(Model model, const Kernels& kernels, int threads, int num_pages)
    : model_(validated(std::move(model), threads, num_pages)),
      kernels_(kernels),
      pool_(threads),
      kv_(KvLayout(shape().type, static_cast<int>(model_.layers.size()), shape().num_kv_heads,
                   shape().head_dim),
          num_pages),
      hidden_(shape().hidden_size),
      delta_(shape().hidden_size),
      operand_(
          operand_size(std::max({shape().hidden_size, shape().query_size(), shape().mlp_size}))),
      wide_(std::max(shape().qkv_size(), shape().mlp_in_size())),
      angles_(shape().head_dim),
      logits_(model_.head.outputs()),
      samplers_(threads, Sampler(kernels, shape().vocab_size)),
      attention_scratch_(threads) {
  logits_.reserve(kHeadRows);
}

StepOutput Decoder::step(const std::vector<Segment>& segments, bool with_hidden_states) {
  const std::lock_guard lock(mutex_);
  for (const Segment& segment : segments) validate(segment, 0);
  if (segments.empty()) return {};

  const ThreadPool::Awake awake(pool_);
  runs_.clear();
  for (const Segment& segment : segments) add_runs(segment);
  return forward(with_hidden_states);
}

std::vector<std::vector<Pick>> Decoder::roll_out(const std::vector<Rollout>& rollouts) {
  const std::lock_guard lock(mutex_);
  runs_.clear();
  std::vector<size_t> going;  // by run: its rollout
  for (const auto& [segment, steps, min_confidence, end_tokens] : rollouts) {
    require(steps > 0 && segment.num_picks <= 1 && segment.branches.empty() &&
                segment.scored_tokens.empty() && (steps == 1 || segment.masks.empty()),
            "a segment can't be rolled out");
    validate(segment, steps - 1);
    going.push_back(runs_.size());
    add_runs(segment);
  }

  const ThreadPool::Awake awake(pool_);
  std::vector<std::vector<Pick>> picks(rollouts.size());
  while (!runs_.empty()) {
    StepOutput output = forward(false);
    auto pick = output.picks.begin();
    size_t kept = 0;
    for (size_t i = 0; i < runs_.size(); ++i) {
      std::vector<Pick>& own = picks[going[i]];
      if (runs_[i].num_picks) own.push_back(std::move(*pick++));
      if (rollouts[going[i]].ends_with(own)) continue;
      runs_[i].first = runs_[i].end();
      runs_[i].tokens.push_back(own.back().token);
      std::swap(runs_[kept], runs_[i]);
      going[kept++] = going[i];
    }
    runs_.resize(kept);
  }
  return picks;
}

void Decoder::add_runs(const Segment& segment) {
  runs_.push_back({&segment, segment.tokens, segment.start, segment.num_picks, true, {}});
  const auto tokens = segment.tokens.begin(), pages = segment.slot->block_table().begin();
  for (const auto& [position, token, page] : segment.branches) {
    runs_.push_back({&segment, {tokens, tokens + (position - segment.start)}, position, 1, false,
                     {pages, pages + position / kLanes}});
    runs_.back().tokens.push_back(token);
    runs_.back().forked_table.push_back(page);
  }
}

// One pass of the model over runs_.
StepOutput Decoder::forward(bool with_hidden_states) {
  StepOutput output;
  lay_out();
  embed();
  const int num_layers = static_cast<int>(model_.layers.size());
  for (int index = 0; index < num_layers; ++index) {
    store_keys_and_values(model_.layers[index], index);
    if (index == num_layers - 1) keep_head_rows();
    run_attention(model_.layers[index], index);
    run_mlp(model_.layers[index]);
  }
  if (with_hidden_states) output.hidden_states.resize(rows_.size() * shape().hidden_size);
  run_head(output);
  return output;
}

void Decoder::discard_pages(const std::vector<int32_t>& pages) {
  const std::lock_guard lock(mutex_);
  for (int32_t page : pages) kv_.discard(page);
}

void Decoder::validate(const Segment& segment, int lookahead) const {
  const int num_positions = model_.positions ? model_.positions->outputs() : 1 << 30;
  segment.validate(shape().vocab_size, kv_.num_pages(), num_positions, lookahead);
}

// Lists the step's rows and attention tasks, and makes room for them.
void Decoder::lay_out() {
  rows_.clear();
  forks_.clear();
  int longest = 0;
  for (const Run& run : runs_) {
    for (int position = run.first; position < run.end(); ++position) {
      rows_.push_back({&run, run.tokens[position - run.segment->start], position});
    }
    if (!run.forked_table.empty()) forks_.push_back(&run);
    longest = std::max(longest, run.end());
  }
  list_query_tiles();
  for (Rows* buffer : {&hidden_, &delta_, &operand_, &wide_, &angles_}) {
    buffer->reserve(static_cast<int>(rows_.size()));
  }
  for (std::vector<float>& scratch : attention_scratch_) {
    scratch.resize(std::max(scratch.size(), attention_scratch_size(shape().head_dim, longest)));
  }
}

// A segment's tiles for one KV head, its branches' included, read the same keys and values. So
// they follow each other in one task, as far as that leaves enough tasks for the threads.
void Decoder::list_query_tiles() {
  constexpr int kTasksPerThread = 4;
  const int num_rows = static_cast<int>(rows_.size()), num_heads = shape().num_kv_heads;
  const int group = shape().num_heads / num_heads;
  const int per_task = std::clamp(
      num_rows * shape().num_heads / kMaxQueries / (kTasksPerThread * pool_.size()), 1, 32);
  tiles_.clear();
  task_starts_.clear();
  for (int begin = 0, row = 0; begin < num_rows; begin = row) {
    for (int head = 0; head < num_heads; ++head) {
      int count = 0;
      for (row = begin; row < num_rows && rows_[row].run->segment == rows_[begin].run->segment;) {
        const int length = rows_[row].run->end() - rows_[row].position;
        for (int first = 0; first < length * group; first += kMaxQueries) {
          if (count++ % per_task == 0) task_starts_.push_back(tiles_.size());
          tiles_.push_back({row, head, first, std::min(kMaxQueries, length * group - first)});
        }
        row += length;
      }
    }
  }
  task_starts_.push_back(tiles_.size());
}

// Once the last layer's keys and values are stored, only the rows that reach the head matter.
void Decoder::keep_head_rows() {
  int kept = 0;
  for (int row = 0; row < static_cast<int>(rows_.size()); ++row) {
    const Run& run = *rows_[row].run;
    if (rows_[row].position < run.end() - run.num_head_rows()) continue;
    if (kept < row) {
      rows_[kept] = rows_[row];
      std::copy_n(hidden_[row], shape().hidden_size, hidden_[kept]);
      std::copy_n(wide_[row], shape().query_size(), wide_[kept]);
    }
    ++kept;
  }
  rows_.resize(kept);
  list_query_tiles();
}

template <class Body>
void Decoder::for_each_row(const Body& body) {
  pool_.run(static_cast<int>(rows_.size()), [&](int row, int) { body(row); });
}

void Decoder::project(const Matrix& matrix, const Rows& out) {
  matrix.apply(kernels_, pool_, operand_, static_cast<int>(rows_.size()), out);
}

// Adds the row's pending delta to the residual stream. Leaves the norm of the sum in delta_, and
// as an operand in operand_.
void Decoder::normalize(const Norm& norm, int row, int operand_row) {
  const int size = shape().hidden_size;
  float *hidden = hidden_[row], *delta = delta_[row];
  for (int i = 0; i < size; ++i) hidden[i] += delta[i];
  kernels_.normalize(hidden, size, shape().layer_norm, shape().norm_eps, norm.weight.data(),
                     norm.bias.empty() ? nullptr : norm.bias.data(), delta);
  kernels_.to_operand(shape().type, delta, size, operand_[operand_row]);
}

void Decoder::embed() {
  for_each_row([&](int row) {
    std::fill_n(hidden_[row], shape().hidden_size, 0.0f);
    std::fill_n(delta_[row], shape().hidden_size, 0.0f);
    model_.embedding.add_row(rows_[row].token, delta_[row]);
    if (model_.positions) model_.positions->add_row(rows_[row].position, delta_[row]);
    if (model_.rope) model_.rope->angles(rows_[row].position, angles_[row]);
  });
}

void Decoder::store_keys_and_values(const Layer& layer, int index) {
  for_each_row([&](int row) { normalize(layer.attention_norm, row, row); });
  project(layer.qkv, wide_);
  for_each_row([&](int row) {
    const auto& [run, token, position] = rows_[row];
    for (int head = 0; head < shape().num_heads + shape().num_kv_heads; ++head) {
      float* values = wide_[row] + head * shape().head_dim;
      const Norm& norm = head < shape().num_heads ? layer.query_norm : layer.key_norm;
      if (!norm.weight.empty()) {
        std::copy_n(values, shape().head_dim, operand_[row]);  // free until the next matmul
        kernels_.normalize(operand_[row], shape().head_dim, false, shape().norm_eps,
                           norm.weight.data(), nullptr, values);
      }
      if (model_.rope) model_.rope->rotate(angles_[row], values);
    }
    const float* keys = wide_[row] + shape().query_size();
    kv_.write(run->block_table()[position / kLanes], position % kLanes, index, keys,
              keys + shape().kv_size());
  });
  pool_.run(static_cast<int>(forks_.size()), [&](int fork, int) {
    const Run& run = *forks_[fork];
    kv_.copy(run.segment->slot->block_table()[run.first / kLanes], run.forked_table.back(), index,
             run.first % kLanes);
  });
}

void Decoder::run_attention(const Layer& layer, int index) {
  pool_.run(static_cast<int>(task_starts_.size()) - 1, [&](int task, int thread) {
    for (size_t tile = task_starts_[task]; tile < task_starts_[task + 1]; ++tile) {
      attend(tiles_[tile], index, thread);
    }
  });
  for_each_row([&](int row) {
    kernels_.to_operand(shape().type, wide_[row], shape().query_size(), operand_[row]);
  });
  project(layer.attention_out, delta_);
}

// Each query in wide_ is replaced by its result.
void Decoder::attend(const QueryTile& tile, int layer, int thread) {
  const int group = shape().num_heads / shape().num_kv_heads, head_dim = shape().head_dim;
  const int window = model_.layers[layer].window;
  Attention job{};
  job.type = kv_.layout().type;
  job.head_dim = head_dim;
  job.scale = 1.0f / __builtin_sqrtf(static_cast<float>(head_dim));
  job.first_block = kv_.block(0, layer, tile.kv_head);
  job.page_bytes = kv_.layout().page_bytes;
  job.block_table = rows_[tile.first_row].run->block_table();
  job.num_queries = tile.count;
  job.scratch = attention_scratch_[thread].data();
  for (int q = 0; q < tile.count; ++q) {
    const int row = tile.first_row + (tile.first + q) / group;
    const int head = tile.kv_head * group + (tile.first + q) % group;
    job.queries[q] = wide_[row] + head * head_dim;
    job.lengths[q] = rows_[row].position + 1;
    job.starts[q] = window ? std::max(job.lengths[q] - window, 0) : 0;
  }
  kernels_.attend(job);
}

void Decoder::run_mlp(const Layer& layer) {
  for_each_row([&](int row) { normalize(layer.mlp_norm, row, row); });
  project(layer.mlp_in, wide_);
  for_each_row([&](int row) {
    kernels_.activate(shape().activation, wide_[row], shape().mlp_size);
    kernels_.to_operand(shape().type, wide_[row], shape().mlp_size, operand_[row]);
  });
  project(layer.mlp_out, delta_);
}

void Decoder::run_head(StepOutput& output) {
  const int num_picks = static_cast<int>(rows_.size());
  const size_t size = shape().hidden_size;
  for (const Row& row : rows_) {
    output.picks.push_back(samplers_[0].blank_pick(row.run->segment->slot->sampling()));
  }
  for (int first = 0; first < num_picks; first += kHeadRows) {
    const int count = std::min(kHeadRows, num_picks - first);
    pool_.run(count, [&](int i, int) {
      const int row = first + i;
      normalize(model_.final_norm, row, i);
      if (!output.hidden_states.empty()) {
        std::copy_n(delta_[row], size, &output.hidden_states[row * size]);
      }
    });
    model_.head.apply(kernels_, pool_, operand_, count, logits_);
    pool_.run(count, [&](int i, int thread) {
      sample(rows_[first + i], logits_[i], samplers_[thread], output.picks[first + i]);
    });
  }
}

void Decoder::sample(const Row& row, const float* logits, Sampler& sampler, Pick& out) const {
  const Run& run = *row.run;
  const Segment& segment = *run.segment;
  const int pick = row.position - (run.end() - run.num_picks);  // < 0 if it scores
  if (pick < 0) return sampler.score(logits, segment.scored_tokens.end()[pick], out);

  RowEdits edits{segment.slot->edits(), run.tokens.data(), row.position + 1 - segment.start, nullptr};
  if (run.is_own && !segment.masks.empty()) {
    edits.mask = &segment.masks[static_cast<size_t>(pick) * mask_words(shape().vocab_size)];
  }
  const bool judges = run.is_own && pick < static_cast<int>(segment.proposals.size());
  Sampling sampling = segment.slot->sampling();
  sampling.with_confidence &= run.is_own;
  sampler.pick(logits, sampling, edits, row.position + 1,
               judges ? &segment.proposals[pick] : nullptr, out);
}

}  // namespace seedspec
