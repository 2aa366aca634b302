#include "speculator.h"

#include <algorithm>

#include "require.h"

namespace seedspec {

Speculator::Speculator(std::vector<std::pair<Program, Program>> stages, int vocab_size,
                       const Kernels& kernels, int threads)
    : vocab_size_(vocab_size), pool_(threads) {
  require(threads > 0 && vocab_size > 0 && !stages.empty(),
          "a speculator needs a thread, a token and a stage");
  int width = stages[0].first.given.width;
  for (auto& [body, head] : stages) {
    require(width > 0 && body.given.width == width && !body.num_kv_layers &&
                body.num_tokens >= vocab_size,
            "a stage does not follow from the one before");
    width = body.output.width;
    head.check_as_head(width, vocab_size);
    bodies_.emplace_back(std::move(body), kernels, pool_).reserve(kHeadRows);
    heads_.emplace_back(std::move(head), kernels, pool_).reserve(kHeadRows);
  }
  samplers_ = std::vector<Sampler>(threads, Sampler(kernels, vocab_size));
}

std::vector<std::vector<Pick>> Speculator::speculate(const std::vector<Anchor>& anchors,
                                                     int num_stages) {
  const std::lock_guard lock(mutex_);
  require(num_stages > 0 && num_stages <= static_cast<int>(bodies_.size()), "no such stage");
  std::vector<std::vector<Pick>> picks;
  for (const Anchor& anchor : anchors) {
    validate(anchor);
    picks.emplace_back(num_stages, samplers_[0].blank_pick(anchor.slot->sampling(), false));
  }

  const ThreadPool::Awake awake(pool_);
  for (size_t first = 0; first < anchors.size(); first += kHeadRows) {
    const int count = static_cast<int>(std::min<size_t>(kHeadRows, anchors.size() - first));
    std::vector<Row> rows(count);
    for (int stage = 0; stage < num_stages; ++stage) {
      Interpreter &body = bodies_[stage], &head = heads_[stage];
      for (int row = 0; row < count; ++row) {
        const Anchor& anchor = anchors[first + row];
        const int32_t token = stage ? picks[first + row][stage - 1].token : anchor.token;
        rows[row].token = token == kNoToken ? 0 : token;
        std::copy_n(stage ? bodies_[stage - 1].output(row) : anchor.hidden_state.data(),
                    body.program().given.width, body.input(row));
      }
      body.run(rows, nullptr);
      head.run_on(body, 0, rows);
      pool_.run(count, [&](int row, int thread) {
        const Anchor& anchor = anchors[first + row];
        samplers_[thread].pick(head.output(row), anchor.slot->sampling(),
                               {anchor.slot->edits(), nullptr, 0, nullptr}, anchor.position + stage,
                               nullptr, picks[first + row][stage]);
      });
    }
  }
  return picks;
}

void Speculator::validate(const Anchor& anchor) const {
  require(anchor.hidden_state.size() == static_cast<size_t>(bodies_[0].program().given.width),
          "a hidden state has the wrong size");
  require(anchor.token >= 0 && anchor.token < vocab_size_, "a token id is out of range");
  require(anchor.position > 0 && anchor.position < 1 << 30, "an anchor's position is out of range");
  require(anchor.slot->vocab_size() == vocab_size_, "an anchor's slot is another model's");
  require(anchor.slot->is_counted_to(anchor.position),
          "an anchor's history does not end where it does");
}

}  // namespace seedspec
