// From one row of logits to a token and its logprobs. docs/sampling.md specifies the rule.
#pragma once

#include <utility>
#include <vector>

#include "kernels.h"
#include "logit_edits.h"
#include "noise.h"

namespace seedspec {

struct Sampling {
  int64_t seed;
  uint32_t choice;
  float temperature;  // 0 is greedy
  int top_k;          // 0 is off
  float top_p;
  float min_p;
  int num_top_logprobs;   // -1 asks for no logprobs at all
  bool sampled_logprobs;  // of the distribution that the token is drawn from, not the raw one
  bool with_confidence;
  uint32_t stream;
  int vocab_limit = 0;  // if positive, tokens from this id on have no logits
  bool with_support = false;

  bool valid() const {
    return temperature >= 0.0f && temperature < kInfinity && top_k >= 0 && top_p >= 0.0f &&
           top_p <= 1.0f && min_p >= 0.0f && min_p <= 1.0f && num_top_logprobs >= -1;
  }
};

// A drafted token, and the distribution that it was drawn from. A token outside the support is
// rejected.
struct Proposal {
  int32_t token;
  std::vector<int32_t> support;
  std::vector<float> logprobs;

  void validate(int vocab_size) const;
};

// Rows whose logits exist at once, so that memory doesn't grow as rows times vocabulary.
constexpr int kHeadRows = 48;

constexpr int32_t kNoToken = -1;  // the logits held a NaN or +infinity, or nothing allowed

struct Pick {
  int32_t token = kNoToken;
  float logprob = 0.0f;
  std::vector<std::pair<int32_t, float>> top_logprobs;
  // With Sampling::with_confidence. A confidence is a softmax value of the scores compared.
  float confidence = 0.0f;
  int32_t runner_up = kNoToken;
  float runner_up_confidence = 0.0f;
  // With Sampling::with_support: the tokens that it was picked among, as a mask. A list of them
  // would need room for the whole vocabulary, 32 times as much.
  std::vector<uint32_t> support;
};

// One thread's sampler, with scratch space for a vocabulary.
class Sampler {
 public:
  Sampler(const Kernels& kernels, int vocab_size);

  // A Pick with room for what `sampling` asks for. Only one with room for a support gets it.
  Pick blank_pick(const Sampling& sampling, bool may_have_support) const;

  // These two fill in a blank pick. They allocate nothing, so they can't throw.

  // Chooses the token at `position`. With a proposal, the token is that one, or else one from the
  // residual distribution.
  void pick(const float* raw, const Sampling& sampling, const RowEdits& edits, uint32_t position,
            const Proposal* proposal, Pick& out);
  // Takes `token` as given, and reports its raw logprobs.
  void score(const float* raw, int32_t token, Pick& out);

 private:
  void rate_greedy(const float* logits, Pick& out);
  void rate_race(const float* logits, float peak, uint64_t cutoff, const Sampling& sampling,
                 uint32_t position, Pick& out) const;
  void report(const float* logits, float temperature, Pick& out);
  bool survives(const float* logits, int32_t token, uint64_t cutoff, float min_p) const;
  void keep_survivors(const float* logits, uint64_t cutoff, float min_p);
  void mark_survivors(const float* logits, uint64_t cutoff, float min_p, uint32_t* mask) const;
  int32_t judge(const Proposal& proposal, float peak, const Sampling& sampling, uint32_t position);
  uint64_t truncate(const float* logits, float peak, const Sampling& sampling);
  uint64_t nucleus_cutoff(size_t count, float top_p);
  int32_t race(const float* logits, int32_t favourite, uint64_t cutoff, const Sampling& sampling,
               uint32_t position) const;
  void rank_best(const float* logits, size_t count);
  uint64_t mass(uint64_t rank) const;

  const Kernels& kernels_;
  int vocab_size_;
  LogitEditor editor_;
  std::vector<float> edited_;
  std::vector<float> kept_;      // logits, or -infinity for a token that did not survive
  std::vector<float> weights_;   // by token: its probability over the likeliest token's
  std::vector<uint64_t> ranks_;  // candidates, as rank_of() gives them
};

}  // namespace seedspec
