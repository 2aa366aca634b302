#include "speculator.h"

#include <algorithm>

#include "require.h"

namespace seedspec {
namespace {

std::vector<Stage> validated(std::vector<Stage> stages, const Mixing& mixing, int threads) {
  require(threads > 0 && !stages.empty(), "a speculator needs a thread and a stage");
  const Matrix& head = stages[0].head;
  const auto check = [&](const Matrix& matrix, int outputs, int inputs) {
    require(matrix.type() == head.type() && matrix.outputs() == outputs &&
                matrix.inputs() == inputs,
            "a matrix has the wrong type or shape");
  };
  int width = stages[0].projection.inputs();
  require(mixing.input_norm.empty() || mixing.input_norm.size() == static_cast<size_t>(width),
          "a norm has the wrong size");
  for (const Stage& stage : stages) {
    check(stage.embedding, head.outputs(), head.inputs());
    check(stage.projection, head.inputs(), width);
    check(stage.head, head.outputs(), head.inputs());
    require(stage.norm.has_size(head.inputs()) && !stage.norm.bias.empty(),
            "a norm has the wrong size");
    width = head.inputs();
  }
  return stages;
}

}  // namespace

Speculator::Speculator(std::vector<Stage> stages, Mixing mixing, const Kernels& kernels,
                       int threads)
    : stages_(validated(std::move(stages), mixing, threads)),
      mixing_(std::move(mixing)),
      kernels_(kernels),
      pool_(threads),
      operand_(operand_size(std::max(hidden_size(), inner_size()))),
      projected_(inner_size()),
      scratch_(std::max(hidden_size(), inner_size())),
      logits_(vocab_size()),
      samplers_(threads, Sampler(kernels, vocab_size())) {
  for (Rows* buffer : {&operand_, &projected_, &scratch_, &logits_}) buffer->reserve(kHeadRows);
}

std::vector<std::vector<Pick>> Speculator::speculate(const std::vector<Stem>& stems,
                                                     int num_stages) {
  const std::lock_guard lock(mutex_);
  require(num_stages > 0 && num_stages <= static_cast<int>(stages_.size()), "no such stage");
  std::vector<std::vector<Pick>> picks;
  for (const Stem& stem : stems) {
    validate(stem);
    picks.emplace_back(num_stages, samplers_[0].blank_pick(stem.slot->sampling()));
  }

  const ThreadPool::Awake awake(pool_);
  for (size_t first = 0; first < stems.size(); first += kHeadRows) {
    const int rows = static_cast<int>(std::min<size_t>(kHeadRows, stems.size() - first));
    pool_.run(rows, [&](int row, int) { take_input(stems[first + row], row); });
    for (int index = 0; index < num_stages; ++index) {
      const Stage& stage = stages_[index];
      stage.projection.apply(kernels_, pool_, operand_, rows, projected_);
      pool_.run(rows, [&](int row, int) {
        const int32_t token = index ? picks[first + row][index - 1].token : stems[first + row].token;
        mix(stage, token == kNoToken ? 0 : token, row);
      });
      stage.head.apply(kernels_, pool_, operand_, rows, logits_);
      pool_.run(rows, [&](int row, int thread) {
        const Stem& stem = stems[first + row];
        samplers_[thread].pick(logits_[row], stem.slot->sampling(),
                               {stem.slot->edits(), nullptr, 0, nullptr}, stem.position + index,
                               nullptr, picks[first + row][index]);
      });
    }
  }
  return picks;
}

void Speculator::validate(const Stem& stem) const {
  require(stem.hidden_state.size() == static_cast<size_t>(hidden_size()),
          "a hidden state has the wrong size");
  require(stem.token >= 0 && stem.token < vocab_size(), "a token id is out of range");
  require(stem.position > 0 && stem.position < 1 << 30, "a stem's position is out of range");
  require(stem.slot->vocab_size() == vocab_size(), "a stem's slot is another model's");
  require(stem.slot->is_counted_to(stem.position), "a stem's history does not end where it does");
}

void Speculator::take_input(const Stem& stem, int row) {
  const float* state = stem.hidden_state.data();
  if (!mixing_.input_norm.empty()) {
    kernels_.normalize(state, hidden_size(), false, mixing_.norm_eps, mixing_.input_norm.data(),
                       nullptr, scratch_[row]);
    state = scratch_[row];
  }
  kernels_.to_operand(type(), state, hidden_size(), operand_[row]);
}

// From the row's projected state and its last token, to the next state in operand_.
void Speculator::mix(const Stage& stage, int32_t token, int row) {
  const int size = inner_size();
  float *mixed = projected_[row], *scratch = scratch_[row];
  std::fill_n(scratch, size, 0.0f);
  stage.embedding.add_row(token, scratch);
  for (int i = 0; i < size; ++i) {
    mixed[i] = mixing_.state_weight * mixed[i] + mixing_.token_weight * scratch[i];
  }
  kernels_.normalize(mixed, size, false, mixing_.norm_eps, stage.norm.weight.data(),
                     stage.norm.bias.data(), scratch);
  kernels_.activate(Activation::kGelu, scratch, size);
  kernels_.to_operand(type(), scratch, size, operand_[row]);
}

}  // namespace seedspec
