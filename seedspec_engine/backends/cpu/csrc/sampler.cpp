#include "sampler.h"

#include <algorithm>
#include <cfloat>
#include <functional>

#include "require.h"

namespace seedspec {
namespace {

// A key that orders tokens totally: the higher logit is greater, and of equals the lower id.
uint64_t rank_of(float logit, int32_t token) {
  const uint32_t bits = bit_cast<uint32_t>(logit + 0.0f);  // the sum makes -0 into +0
  const uint32_t ordered = bits >> 31 ? ~bits : bits | 0x80000000;
  return uint64_t{ordered} << 32 | ~static_cast<uint32_t>(token);
}

int32_t token_of(uint64_t rank) { return static_cast<int32_t>(~static_cast<uint32_t>(rank)); }

}  // namespace

void Proposal::validate(int vocab_size) const {
  require(support.size() == logprobs.size(), "a proposal's logprobs do not match its support");
  for (int32_t id : support) require(id >= 0 && id < vocab_size, "a token id is out of range");
}

Sampler::Sampler(const Kernels& kernels, int vocab_size)
    : kernels_(kernels),
      vocab_size_(vocab_size),
      editor_(vocab_size),
      edited_(vocab_size),
      kept_(vocab_size),
      weights_(vocab_size),
      ranks_(vocab_size) {}

Pick Sampler::blank_pick(const Sampling& sampling, bool may_have_support) const {
  Pick blank;
  blank.top_logprobs.resize(std::clamp(sampling.num_top_logprobs, 0, vocab_size_));
  if (sampling.with_support && may_have_support) blank.support.resize(mask_words(vocab_size_));
  return blank;
}

void Sampler::pick(const float* raw, const Sampling& sampling, const RowEdits& edits,
                   uint32_t position, const Proposal* proposal, Pick& out) {
  const float* logits = raw;
  if (!edits.empty()) {
    if (kernels_.peak(raw, vocab_size_) == kInfinity) return;  // a mask must not hide a NaN
    logits = edited_.data();
    std::copy_n(raw, vocab_size_, edited_.begin());
    editor_.apply(edits, edited_.data());
  }
  const float peak = kernels_.peak(logits, vocab_size_);
  if (peak == kInfinity || peak == -kInfinity) return;
  out.token = static_cast<int32_t>(std::find(logits, logits + vocab_size_, peak) - logits);
  const bool greedy = sampling.temperature == 0.0f;
  const uint64_t cutoff = greedy ? rank_of(peak, out.token) : truncate(logits, peak, sampling);
  const float min_p = greedy ? 0.0f : sampling.min_p;
  if (!out.support.empty()) mark_survivors(logits, cutoff, min_p, out.support.data());
  if (!greedy && proposal) {
    keep_survivors(logits, cutoff, min_p);
    out.token = judge(*proposal, peak, sampling, position);
  } else if (!greedy) {
    out.token = race(logits, out.token, cutoff, sampling, position);
  }
  if (sampling.with_confidence) {
    greedy ? rate_greedy(logits, out) : rate_race(logits, peak, cutoff, sampling, position, out);
  }

  if (sampling.num_top_logprobs < 0) return;
  if (!sampling.sampled_logprobs) return report(raw, 1.0f, out);
  keep_survivors(logits, cutoff, min_p);
  report(kept_.data(), greedy ? 1.0f : sampling.temperature, out);
}

void Sampler::keep_survivors(const float* logits, uint64_t cutoff, float min_p) {
  for (int32_t token = 0; token < vocab_size_; ++token) {
    kept_[token] = survives(logits, token, cutoff, min_p) ? logits[token] : -kInfinity;
  }
}

void Sampler::mark_survivors(const float* logits, uint64_t cutoff, float min_p,
                             uint32_t* mask) const {
  for (int32_t token = 0; token < vocab_size_; ++token) {
    const bool is_left = logits[token] > -kInfinity && survives(logits, token, cutoff, min_p);
    mask[token / 32] |= uint32_t{is_left} << token % 32;
  }
}

// The ratio rule over kept_, which it overwrites. Probabilities are counted as weights are, so
// that all of them come to `total`.
int32_t Sampler::judge(const Proposal& proposal, float peak, const Sampling& sampling,
                       uint32_t position) {
  const double total = kernels_.exp_sum(kept_.data(), vocab_size_, peak,
                                        1.0f / sampling.temperature, weights_.data());
  const NoiseKey key{sampling.seed, sampling.choice, kAcceptStream, position};
  for (float& logit : kept_) logit = (logit - peak) / sampling.temperature;
  for (size_t i = 0; i < proposal.support.size(); ++i) {
    const int32_t token = proposal.support[i];
    const double target = weights_[token], draft = exp_f32(proposal.logprobs[i]) * total;
    if (token == proposal.token && uniform(key.words(0)[0]) * draft < target) return token;
    kept_[token] = target > draft ? static_cast<float>(log_f64(target - draft)) : -kInfinity;
  }
  const auto favourite = std::max_element(kept_.begin(), kept_.end());
  if (*favourite == -kInfinity) {  // the two distributions differ only by rounding
    return static_cast<int32_t>(std::max_element(weights_.begin(), weights_.end()) -
                                weights_.begin());
  }
  const Sampling plain{sampling.seed, sampling.choice, 1.0f, 0, 1.0f, 0.0f, -1, false, false,
                       kResampleStream};
  return race(kept_.data(), static_cast<int32_t>(favourite - kept_.begin()), 0, plain, position);
}

void Sampler::score(const float* raw, int32_t token, Pick& out) {
  const float peak = kernels_.peak(raw, vocab_size_);
  if (peak == kInfinity || peak == -kInfinity) return;
  out.token = token;
  report(raw, 1.0f, out);
}

void Sampler::rate_greedy(const float* logits, Pick& out) {
  float* weights = weights_.data();
  const double total = kernels_.exp_sum(logits, vocab_size_, logits[out.token], 1.0f, weights);
  out.confidence = 1.0 / total;
  weights[out.token] = 0.0f;
  const float second = kernels_.peak(weights, vocab_size_);
  if (second == 0.0f) return;
  out.runner_up = static_cast<int32_t>(std::find(weights, weights + vocab_size_, second) - weights);
  out.runner_up_confidence = second / total;
}

// Confidences reach no reply, so tokens too unlikely to matter are left out.
void Sampler::rate_race(const float* logits, float peak, uint64_t cutoff, const Sampling& sampling,
                        uint32_t position, Pick& out) const {
  const NoiseKey key{sampling.seed, sampling.choice, sampling.stream, position};
  const auto weight_of = [&](int32_t token) -> double {
    const double noise = gumbel(key.words(token / 4)[token % 4]);
    return exp_f32((logits[token] - peak) / sampling.temperature + noise);
  };
  const float floor = peak - 10.0f * sampling.temperature;
  const double first = weight_of(out.token);
  double second = 0.0, total = first;
  for (int32_t token = 0; token < vocab_size_; ++token) {
    if (logits[token] < floor || token == out.token) continue;
    if (!survives(logits, token, cutoff, sampling.min_p)) continue;
    const double weight = weight_of(token);
    total += weight;
    if (weight > second) {
      second = weight;
      out.runner_up = token;
    }
  }
  out.confidence = first / total;
  out.runner_up_confidence = second / total;
}

// Fills in the logprobs of out.token and of the likeliest tokens.
void Sampler::report(const float* logits, float temperature, Pick& out) {
  const float peak = kernels_.peak(logits, vocab_size_);
  const double log_total =
      log_f64(kernels_.exp_sum(logits, vocab_size_, peak, 1.0f / temperature, weights_.data()));
  const auto logprob = [&](int32_t token) {
    const double exact = (static_cast<double>(logits[token]) - peak) / temperature - log_total;
    return static_cast<float>(std::max(exact, -double{FLT_MAX}));
  };
  out.logprob = logprob(out.token);
  auto& top = out.top_logprobs;
  if (top.empty()) return;
  rank_best(logits, top.size());
  for (size_t i = 0; i < top.size(); ++i) {
    top[i] = {token_of(ranks_[i]), logprob(token_of(ranks_[i]))};
  }
  while (logits[top.back().first] == -kInfinity) top.pop_back();
}

// Whether top_k, top_p and min_p let the token through, after truncate() gave `cutoff`.
bool Sampler::survives(const float* logits, int32_t token, uint64_t cutoff, float min_p) const {
  return rank_of(logits[token], token) >= cutoff && (min_p == 0.0f || weights_[token] >= min_p);
}

// Puts the `count` best ranks first in ranks_, in descending order.
void Sampler::rank_best(const float* logits, size_t count) {
  for (int32_t token = 0; token < vocab_size_; ++token) {
    ranks_[token] = rank_of(logits[token], token);
  }
  std::partial_sort(ranks_.begin(), ranks_.begin() + count, ranks_.end(), std::greater{});
}

// A token's weight in fixed point. Sums of these are exact, so their order can't matter.
uint64_t Sampler::mass(uint64_t rank) const {
  return static_cast<int64_t>(weights_[token_of(rank)] * 0x1p40f);
}

// The lowest rank that top_k and top_p let through. Fills weights_ if top_p or min_p is on.
uint64_t Sampler::truncate(const float* logits, float peak, const Sampling& sampling) {
  if (sampling.top_p < 1.0f || sampling.min_p > 0.0f) {
    kernels_.exp_sum(logits, vocab_size_, peak, 1.0f / sampling.temperature, weights_.data());
  }
  size_t count = 0;
  if (sampling.top_k > 0 && sampling.top_k < vocab_size_) {
    count = sampling.top_k;
    rank_best(logits, count);
  } else if (sampling.top_p < 1.0f) {
    for (int32_t token = 0; token < vocab_size_; ++token) {
      if (weights_[token] >= 0x1p-40f) ranks_[count++] = rank_of(logits[token], token);
    }
  } else {
    return 0;
  }
  return sampling.top_p < 1.0f ? nucleus_cutoff(count, sampling.top_p) : ranks_[count - 1];
}

// The last of the fewest best candidates that hold `top_p` of the mass of ranks_[0, count).
// Bisection with nth_element takes linear time, where a sort of the vocabulary would not.
uint64_t Sampler::nucleus_cutoff(size_t count, float top_p) {
  const auto mass_of = [&](auto first, auto last) {
    uint64_t total = 0;
    for (; first != last; ++first) total += mass(*first);
    return total;
  };
  auto first = ranks_.begin(), last = first + count;
  const double needed = static_cast<double>(top_p) * static_cast<double>(mass_of(first, last));
  uint64_t above = 0;  // the mass of the candidates before `first`, which is not yet enough
  while (last - first > 1) {
    const auto middle = first + (last - first) / 2;
    std::nth_element(first, middle, last, std::greater{});
    const uint64_t through_middle = above + mass_of(first, middle);
    if (static_cast<double>(through_middle) >= needed) {
      last = middle;
    } else {
      above = through_middle;
      first = middle;
    }
  }
  return *first;
}

// The argmax of scaled logit plus noise over the surviving tokens. Noise is bounded, so most
// tokens are shown to lose without drawing theirs; the result is that of trying them all.
int32_t Sampler::race(const float* logits, int32_t favourite, uint64_t cutoff,
                      const Sampling& sampling, uint32_t position) const {
  const NoiseKey key{sampling.seed, sampling.choice, sampling.stream, position};
  const double peak = logits[favourite], temperature = sampling.temperature;
  int32_t group = favourite / 4, winner = favourite;
  PhiloxBlock words = key.words(group);
  double best = gumbel(words[favourite % 4]);
  const double hopeless = (best - gumbel_bound(UINT32_MAX)) * temperature;

  for (int32_t token = 0; token < vocab_size_; ++token) {
    const double gap = logits[token] - peak;
    if (gap < hopeless || !survives(logits, token, cutoff, sampling.min_p)) continue;
    if (token / 4 != group) words = key.words(group = token / 4);
    const double scaled = gap / temperature;
    if (scaled + gumbel_bound(words[token % 4]) < best) continue;
    const double score = scaled + gumbel(words[token % 4]);
    if (score > best || (score == best && token < winner)) {
      best = score;
      winner = token;
    }
  }
  return winner;
}

}  // namespace seedspec
