// The library's entry points: XLA's buffers in, the kernels' plain pointers out.
#include "attention.h"
#include "packed.h"
#include "product.h"
#include "xla/ffi/api/ffi.h"
#include "zeros.h"

namespace ffi = xla::ffi;
using namespace eaglejax;

namespace {

using Indices = ffi::Buffer<ffi::S32>;
using Matrix = ffi::BufferR2<ffi::F32>;
using Heads = ffi::BufferR3<ffi::F32>;

template <typename Weight>
void project_as(Matrix x, ffi::RemainingArgs weights, ffi::RemainingRets outs) {
  std::vector<Projection<Weight>> projections;
  for (size_t i = 0; i < weights.size(); ++i) {
    ffi::AnyBuffer weight = *weights.get<ffi::AnyBuffer>(i);
    ffi::Result<Matrix> out = *outs.get<Matrix>(i);
    projections.push_back({static_cast<const Weight*>(weight.untyped_data()), out->typed_data(),
                           weight.dimensions()[0]});
  }
  Product<Weight>(x.typed_data(), x.dimensions()[0], x.dimensions()[1]).run(projections);
}

// ops/matmul has checked the shapes, and that all the weights have one type.
ffi::Error project(Matrix x, ffi::RemainingArgs weights, ffi::RemainingRets outs) {
  bool narrow = weights.get<ffi::AnyBuffer>(0)->element_type() == ffi::BF16;
  (narrow ? project_as<BFloat16> : project_as<float>)(x, weights, outs);
  return ffi::Error::Success();
}

template <typename Weight>
void project_experts_as(Matrix x, Indices owners, ffi::AnyBuffer stack, float* out) {
  int64_t rows = x.dimensions()[0], depth = x.dimensions()[1], columns = stack.dimensions()[1];
  const auto* weights = static_cast<const Weight*>(stack.untyped_data());
  const int32_t* owner = owners.typed_data();
  for (int64_t begin = 0, end = 0; begin < rows; begin = end) {
    int64_t expert = owner[begin];
    while (end < rows && owner[end] == expert) ++end;
    if (expert < 0 || expert >= stack.dimensions()[0]) {
      std::fill(out + begin * columns, out + end * columns, 0.f);
    } else {
      Product<Weight>(x.typed_data() + begin * depth, end - begin, depth)
          .run({{weights + expert * columns * depth, out + begin * columns, columns}});
    }
  }
}

// matmul.py has checked the shapes and types.
ffi::Error project_experts(Matrix x, Indices owners, ffi::AnyBuffer stack,
                           ffi::Result<Matrix> out) {
  auto as = stack.element_type() == ffi::BF16 ? project_experts_as<BFloat16>
                                              : project_experts_as<float>;
  as(x, owners, stack, out->typed_data());
  return ffi::Error::Success();
}

// matmul.py has checked the shapes, and that all the weights have one format. Each is either one
// argument, the store of its panels, or three: scales, zeros and codes.
ffi::Error project_packed(Matrix x, ffi::RemainingArgs parts, ffi::Span<const int64_t> first_lines,
                          int64_t code, int64_t groups, int64_t scale_bytes, int64_t zero_bytes,
                          bool rounds_inputs, ffi::RemainingRets outs) {
  auto part = [&](size_t i) { return parts.get<ffi::AnyBuffer>(i)->untyped_data(); };
  auto bytes = [&](size_t i) { return static_cast<const uint8_t*>(part(i)); };
  std::vector<packed::Matrix> matrices(outs.size());
  for (size_t i = 0; i < outs.size(); ++i) {
    packed::Matrix& m = matrices[i];
    ffi::Result<Matrix> out = *outs.get<Matrix>(i);
    m.out = out->typed_data(), m.columns = out->dimensions()[1];
    if (first_lines.size() > 0) {
      m.panels = static_cast<const packed::Line*>(part(i)) + first_lines[i];
    } else {
      m.scales = bytes(3 * i), m.zeros = bytes(3 * i + 1), m.codes = bytes(3 * i + 2);
    }
  }
  packed::Format format{packed::Code(code), x.dimensions()[1], groups, scale_bytes, zero_bytes};
  packed::project(x.typed_data(), x.dimensions()[0], format, rounds_inputs, matrices);
  return ffi::Error::Success();
}

// attention.py has checked the shapes and types.
ffi::Error attend(Heads q, ffi::AnyBuffer pool, Indices query_starts, Indices page_table,
                  Indices kv_lengths, Indices first_visible, Indices tree_start,
                  ffi::Buffer<ffi::U32> ancestors, float scale, ffi::Result<Heads> out) {
  attention::Shape shape{
      .tokens = q.dimensions()[0],
      .heads = q.dimensions()[1],
      .head_size = q.dimensions()[2],
      .value_size = out->dimensions()[2],
      .row_size = pool.dimensions()[3],
      .pages = pool.dimensions()[0],
      .kv_heads = pool.dimensions()[1],
      .page_size = pool.dimensions()[2],
      .sequences = page_table.dimensions()[0],
      .max_pages = page_table.dimensions()[1],
      .words = ancestors.dimensions()[1],
  };
  attention::Visibility visibility{query_starts.typed_data(), page_table.typed_data(),
                                   kv_lengths.typed_data(),   first_visible.typed_data(),
                                   tree_start.typed_data(),   ancestors.typed_data()};
  auto attend_as = [&](auto element) {
    using Element = decltype(element);
    const auto* rows = static_cast<const Element*>(pool.untyped_data());
    attention::attend<Element>({shape, visibility, q.typed_data(), rows, scale}, out->typed_data());
  };
  pool.element_type() == ffi::BF16 ? attend_as(BFloat16{}) : attend_as(float{});
  return ffi::Error::Success();
}

ffi::Error zeros(ffi::RemainingRets outs) {
  for (size_t i = 0; i < outs.size(); ++i) {
    ffi::Result<ffi::AnyBuffer> out = *outs.get<ffi::AnyBuffer>(i);
    clear_lazily(static_cast<char*>(out->untyped_data()), out->size_bytes());
  }
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" void eaglejax_use_threads(int threads) { create_thread_pool(threads); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(eaglejax_project, project,
                              ffi::Ffi::Bind().Arg<Matrix>().RemainingArgs().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    eaglejax_project_experts, project_experts,
    ffi::Ffi::Bind().Arg<Matrix>().Arg<Indices>().Arg<ffi::AnyBuffer>().Ret<Matrix>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(eaglejax_project_packed, project_packed,
                              ffi::Ffi::Bind()
                                  .Arg<Matrix>()
                                  .RemainingArgs()
                                  .Attr<ffi::Span<const int64_t>>("first_lines")
                                  .Attr<int64_t>("code")
                                  .Attr<int64_t>("groups")
                                  .Attr<int64_t>("scale_bytes")
                                  .Attr<int64_t>("zero_bytes")
                                  .Attr<bool>("rounds_inputs")
                                  .RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(eaglejax_attend, attend,
                              ffi::Ffi::Bind()
                                  .Arg<Heads>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Indices>()
                                  .Arg<Indices>()
                                  .Arg<Indices>()
                                  .Arg<Indices>()
                                  .Arg<Indices>()
                                  .Arg<ffi::Buffer<ffi::U32>>()
                                  .Attr<float>("scale")
                                  .Ret<Heads>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(eaglejax_zeros, zeros, ffi::Ffi::Bind().RemainingRets());

#pragma GCC visibility pop
