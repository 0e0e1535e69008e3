// Vectors as wide as the CPU's, in the vector extensions that GCC and Clang share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace eaglejax {

// A tile of kTileHeight x kTileWidth vectors of sums, and its operands, just fills the registers.
#if defined(__AVX512BW__)
constexpr int kLanes = 16, kTileHeight = 6, kTileWidth = 4;
#elif defined(__AVX2__) && defined(__FMA__)
constexpr int kLanes = 8, kTileHeight = 6, kTileWidth = 2;
#elif defined(__aarch64__) && defined(__AARCH64EL__)
constexpr int kLanes = 4, kTileHeight = 6, kTileWidth = 4;
#else
#error "this CPU has neither AVX2 with FMA nor 64-bit NEON"
#endif

constexpr int kCacheLine = 64;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using BFloat16 = uint16_t;  // the upper half of a float
using LaneIndices = std::make_integer_sequence<uint32_t, kLanes>;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <typename Vector>
INLINE Vector load(const void* address) {
  Vector vector;
  std::memcpy(&vector, address, sizeof vector);
  return vector;
}

template <typename Vector>
__attribute__((noinline, cold)) Vector load_some(const uint8_t* bytes, int64_t count) {
  Vector vector = {};
  if (count > 0) std::memcpy(&vector, bytes, count);
  return vector;
}

// The bytes from `first` on, with zeros from `end` on.
template <typename Vector>
INLINE Vector load_before(const uint8_t* bytes, int64_t first, int64_t end) {
  if (first + int64_t(sizeof(Vector)) <= end) return load<Vector>(bytes + first);
  return load_some<Vector>(bytes + std::min(first, end), end - first);
}

__attribute__((noinline, cold)) inline void store_some(Floats vector, float* to, int64_t count) {
  if (count > 0) std::memcpy(to, &vector, count * sizeof(float));
}

// Stores a vector from `first` on, but nothing from `end` on.
INLINE void store_before(Floats vector, float* floats, int64_t first, int64_t end) {
  if (first + kLanes > end) return store_some(vector, floats + std::min(first, end), end - first);
  std::memcpy(floats + first, &vector, sizeof vector);
}

// Into the second-level cache, which can wait for more lines at once than the first. The address
// is an integer because it may lie past the end of its array.
INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), /*write=*/0, /*locality=*/2);
}

// Stops an x86 compiler from loading a value again for every instruction that uses it.
template <typename Vector>
INLINE Vector in_register(Vector value) {
#ifdef __x86_64__
  asm("" : "+v"(value));
#endif
  return value;
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

// Lane i of the result is lane kPick(i) of `a` followed by `b`.
template <uint32_t (*kPick)(uint32_t), uint32_t... kLane>
INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<uint32_t, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kPick(kLane)...);
#else
  return __builtin_shuffle(a, b, Words{kPick(kLane)...});
#endif
}

// Every other run of kRun lanes, from run kFirst on.
template <uint32_t kFirst, uint32_t kRun>
constexpr uint32_t every_other(uint32_t lane) {
  return (kFirst + lane / kRun * 2) * kRun + lane % kRun;
}

// Within each four lanes, one half of `a`'s and of `b`'s, in turns.
template <uint32_t kHalf>
constexpr uint32_t zipped(uint32_t lane) {
  return lane % 2 * kLanes + lane / 4 * 4 + 2 * kHalf + lane % 4 / 2;
}

template <uint32_t kRun = 1>
INLINE Floats evens(Floats a, Floats b) {
  return shuffle<every_other<0, kRun>>(a, b, LaneIndices{});
}

template <uint32_t kRun = 1>
INLINE Floats odds(Floats a, Floats b) {
  return shuffle<every_other<1, kRun>>(a, b, LaneIndices{});
}

// Leaves the sum of vector i in float i of the array. Every sum adds its lanes in the same order.
template <int kCount, int kTerms = kLanes>
INLINE void sum_each(Floats* vectors) {
  if constexpr (kTerms > 1) {
    UNROLL for (int i = 0; i < kCount; i += 2) {
      Floats a = vectors[i], b = vectors[std::min(i + 1, kCount - 1)];
      vectors[i / 2] = evens(a, b) + odds(a, b);
    }
    sum_each<ceil_div(kCount, 2), kTerms / 2>(vectors);
  }
}

INLINE float largest_lane(Floats v) {
  UNROLL for (int left = kLanes; left > 1; left /= 2) v = maximum(evens(v, v), odds(v, v));
  return v[0];
}

// First each 4 x 4 block within itself, and then the blocks. Every shuffle is one instruction.
INLINE void transpose(Floats (&square)[kLanes]) {
  Floats next[kLanes];
  UNROLL for (int round = 0; round < 2; ++round) {
    UNROLL for (int i = 0; i < kLanes; i += 2) {
      Floats a = square[i / 4 * 4 + i % 4 / 2], b = square[i / 4 * 4 + i % 4 / 2 + 2];
      next[i] = shuffle<zipped<0>>(a, b, LaneIndices{});
      next[i + 1] = shuffle<zipped<1>>(a, b, LaneIndices{});
    }
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
  UNROLL for (int left = kLanes / 4; left > 1; left /= 2) {
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      Floats a = square[i / 4 * 8 + i % 4], b = square[i / 4 * 8 + i % 4 + 4];
      next[i] = evens<4>(a, b);
      next[i + kLanes / 2] = odds<4>(a, b);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// Calls `body` with `height` as a compile-time constant, so that its tile can live in registers.
template <int kHeight = kTileHeight, typename Body>
INLINE void with_constant_height(int64_t height, Body body) {
  if (height == kHeight) return body(std::integral_constant<int, kHeight>{});
  if constexpr (kHeight > 1) with_constant_height<kHeight - 1>(height, body);
}

}  // namespace eaglejax
