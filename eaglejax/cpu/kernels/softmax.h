// A softmax that is taken a block of scores at a time.
#pragma once

#include <cfloat>
#include <cmath>
#include <vector>

#include "simd.h"

namespace eaglejax::attention {

constexpr int kBlock = 64;  // slots, so that what a query sees of a block is one word of bits
constexpr int kBlockVectors = kBlock / kLanes;

// e^x for x <= 0, to float32 precision: 2^n e^r, with a Taylor series for the small remainder r.
INLINE Floats exp_nonpositive(Floats x) {
  constexpr float kLog2E = 1.44269504f, kUnderflow = -87.f;
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves n + 127, an exponent, in the lowest bits
  Floats rounded = x * kLog2E + kRounder;
  Floats n = rounded - kRounder;
  Floats r = x - n * kLn2High - n * kLn2Low;
  Floats series = splat(1.f / 5040);
  UNROLL for (float factorial : {720.f, 120.f, 24.f, 6.f, 2.f, 1.f, 1.f}) {
    series = series * r + 1 / factorial;
  }
  return x < kUnderflow ? Floats{} : series * Floats(Words(rounded) << 23);
}

template <uint32_t... kLane>
INLINE auto bits_to_lanes(uint64_t bits, std::integer_sequence<uint32_t, kLane...>) {
  return (Words{(1u << kLane)...} & uint32_t(bits)) != 0;
}

// Softmax-weighted sums in progress, a row each. `weights` and `values` are relative to e^peak.
struct RunningSums {
  RunningSums(int64_t rows, int64_t width)
      : width(width), peaks(rows, -FLT_MAX), weights(rows), values(rows * width) {}

  INLINE void raise_peak(int64_t row, float peak) {
    if (peak <= peaks[row]) return;
    Floats shrink = exp_nonpositive(splat(peaks[row] - peak));
    weights[row] *= shrink;
    for (int64_t v = 0; v < width; ++v) values[row * width + v] *= shrink;
    peaks[row] = peak;
  }

  // Turns a block of a row's scores into weights, in place. The caller then adds the values.
  INLINE void weigh(int64_t row, Floats* scores, float scale, uint64_t visible) {
    Floats largest = splat(peaks[row]);
    UNROLL for (int v = 0; v < kBlockVectors; ++v) {
      auto shown = bits_to_lanes(visible >> v * kLanes, LaneIndices{});
      scores[v] = shown ? scores[v] * scale : splat(-INFINITY);
      largest = maximum(scores[v], largest);
    }
    float peak = largest_lane(largest);
    raise_peak(row, peak);
    Floats total = weights[row];
    UNROLL for (int v = 0; v < kBlockVectors; ++v) {
      scores[v] = exp_nonpositive(scores[v] - peak);
      total += scores[v];
    }
    weights[row] = total;
  }

  void absorb(RunningSums& other) {
    for (size_t row = 0; row < peaks.size(); ++row) {
      raise_peak(row, other.peaks[row]);
      other.raise_peak(row, peaks[row]);
      weights[row] += other.weights[row];
    }
    for (size_t i = 0; i < values.size(); ++i) values[i] += other.values[i];
  }

  void write_mean(int64_t row, float* out, int64_t size) const {
    Floats total = weights[row];
    sum_each<1>(&total);
    if (total[0] == 0) return;  // the query sees nothing
    const float* sums = reinterpret_cast<const float*>(&values[row * width]);
    for (int64_t i = 0; i < size; ++i) out[i] = sums[i] / total[0];
  }

  int64_t width;
  std::vector<float> peaks;
  std::vector<Floats> weights;  // [rows], still to be summed across lanes
  std::vector<Floats> values;   // [rows, width]
};

}  // namespace eaglejax::attention
