// The two ways to multiply by packed weights. Each lane of a vector belongs to one output.
//
// An arithmetic says how a run of inputs is held, how a word of codes becomes vectors of weights,
// and how their products are summed.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#include <cmath>

#include "format.h"
#include "simd.h"

namespace eaglejax::packed {

// Inputs as they are.
struct FloatArithmetic {
  using Input = float;
  static constexpr int kDepth = 1;  // inputs that one operation takes
  static constexpr bool kIsScaled = false;

  static INLINE float hold(const float* x, int64_t count, Code, Input* to) {
    std::copy_n(x, count, to);
    return 1;
  }

  template <Code kCode>
  static INLINE Words unpack(Words word, int part) {
    constexpr int kRest = 32 - bits_of(kCode);
    Words top = word << (kRest - part * bits_of(kCode));
    // GCC would mask the shifted half too, and with 16 registers it then spills six rows' sums.
    if constexpr (kCode == Code::kBFloat16) return part == 0 ? top : top & 0xffff0000;
    if constexpr (kCode == Code::kFloat8) return from_float8(top);
    return Words(__builtin_convertvector(Ints(top) >> kRest, Floats));
  }

  // e4m3, from the top byte. No subnormal float is made: XLA's threads would read it as zero.
  static INLINE Words from_float8(Words top) {
    constexpr uint32_t kOne = 1 << 23;
    Words size = (top & 0x7f000000) >> 4;
    Floats small = Floats(size + 121 * kOne) - 0x1p-6f, normal = Floats(size + 120 * kOne);
    Floats value = size < kOne ? small : normal > 448 ? splat(NAN) : normal;
    return Words(value) | (top & 0x80000000);
  }

  struct Sum {
    Floats total;
    INLINE void clear() { total = Floats{}; }
    INLINE void add(Words weights, Words inputs) { total += Floats(weights) * Floats(inputs); }
    INLINE Floats value() const { return total; }
  };
};

// Inputs rounded to 16 bits, which x86 multiplies and adds two at a time.
struct IntegerArithmetic {
  using Input = int16_t;
  static constexpr int kDepth = 2;
  static constexpr bool kIsScaled = true;

  // Returns the run's scale, which is not finite if an input is not. `count` is a multiple of 8.
  static INLINE float hold(const float* x, int64_t count, Code code, Input* to) {
    using Four = float __attribute__((vector_size(16)));
    using Bits = uint32_t __attribute__((vector_size(16)));
    Bits sizes = Bits(1e-30f - Four{});  // as integers, they rank NaN above all
    for (int64_t i = 0; i < count; i += 4) {
      Bits size = load<Bits>(x + i) & 0x7fffffff;
      sizes = size > sizes ? size : sizes;
    }
    uint32_t top = std::max({sizes[0], sizes[1], sizes[2], sizes[3]});
    float largest = load<float>(&top), gain = 32767 / largest;
    for (int64_t i = 0; i < count; i += 8) {
      // The sum leaves the nearest integer in a float's lowest bits.
      Bits a = Bits(load<Four>(x + i) * gain + 0x1.8p23f);
      Bits b = Bits(load<Four>(x + i + 4) * gain + 0x1.8p23f);
      // `unpack` pairs each code of a word's low half with the one above it in the high half.
      Bits low = code == Code::kInt4 ? a : Bits{a[0], a[1], b[0], b[1]};
      Bits high = code == Code::kInt4 ? b : Bits{a[2], a[3], b[2], b[3]};
      Bits pairs = (low & 0xffff) | high << 16;
      std::memcpy(to + i, &pairs, sizeof pairs);
    }
    return largest / 32767;
  }

  template <Code kCode>
  static INLINE Words unpack(Words word, int part) {
    constexpr int kRest = 16 - bits_of(kCode);
    return Words(Shorts(word << (kRest - part * bits_of(kCode))) >> kRest);
  }

#ifdef __x86_64__
  struct Sum {
    Ints total;
    INLINE void clear() { total = Ints{}; }
    INLINE void add(Words weights, Words inputs) {
#if defined(__AVX512BW__) && defined(__AVX512VNNI__)
      // Given the intrinsic, GCC 12 copies each sum to another register and back.
      asm("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(weights), "v"(inputs));
#elif defined(__AVX512BW__)
      total = in_register(total + Ints(_mm512_madd_epi16(__m512i(weights), __m512i(inputs))));
#else
      total = in_register(total + Ints(_mm256_madd_epi16(__m256i(weights), __m256i(inputs))));
#endif
    }
    INLINE Floats value() const { return __builtin_convertvector(total, Floats); }
  };
#else
  // NEON sums each half of a pair in a lane of its own.
  struct Sum {
    int32x4_t low, high;
    INLINE void clear() { low = high = int32x4_t{}; }
    INLINE void add(Words weights, Words inputs) {
      low = vmlal_s16(low, vget_low_s16(int16x8_t(weights)), vget_low_s16(int16x8_t(inputs)));
      high = vmlal_high_s16(high, int16x8_t(weights), int16x8_t(inputs));
    }
    INLINE Floats value() const { return vcvtq_f32_s32(vpaddq_s32(low, high)); }
  };
#endif
};

}  // namespace eaglejax::packed
