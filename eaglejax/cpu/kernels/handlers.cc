// The library's entry points: XLA's buffers in, the kernels' plain pointers out.
#include "attention.h"
#include "packed.h"
#include "product.h"
#include "xla/ffi/api/ffi.h"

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

// product.py has checked the shapes, and that all the weights have one type.
ffi::Error project(Matrix x, ffi::RemainingArgs weights, ffi::RemainingRets outs) {
  bool narrow = weights.get<ffi::AnyBuffer>(0)->element_type() == ffi::BF16;
  (narrow ? project_as<BFloat16> : project_as<float>)(x, weights, outs);
  return ffi::Error::Success();
}

// packed.py has checked the shapes, and that all the weights have one format. Each is three
// arguments: codes, scales, and zeros, which may be empty.
ffi::Error project_packed(Matrix x, ffi::RemainingArgs parts, bool rounds_inputs,
                          ffi::RemainingRets outs) {
  auto part = [&](size_t i) { return *parts.get<ffi::AnyBuffer>(i); };
  std::vector<packed::Matrix> matrices;
  for (size_t i = 0; i < outs.size(); ++i) {
    ffi::AnyBuffer codes = part(3 * i), scales = part(3 * i + 1), zeros = part(3 * i + 2);
    matrices.push_back({
        .codes = static_cast<const uint8_t*>(codes.untyped_data()),
        .scales = scales.untyped_data(),
        .zeros = zeros.element_count() ? static_cast<const int8_t*>(zeros.untyped_data()) : nullptr,
        .has_narrow_scales = scales.element_type() == ffi::BF16,
        .out = (*outs.get<Matrix>(i))->typed_data(),
        .columns = codes.dimensions()[0],
    });
  }
  using packed::Code;
  ffi::DataType type = part(0).element_type();
  Code code = type == ffi::U8 ? Code::kInt4 : type == ffi::S8 ? Code::kInt8 : Code::kFloat8;
  int64_t rows = x.dimensions()[0], depth = x.dimensions()[1];
  auto project = rounds_inputs && code != Code::kFloat8 ? packed::project<packed::IntegerArithmetic>
                                                        : packed::project<packed::FloatArithmetic>;
  project(x.typed_data(), rows, {code, depth, depth / part(1).dimensions()[1]}, matrices);
  return ffi::Error::Success();
}

// attention.py has checked the shapes and types.
ffi::Error attend(Heads q, ffi::AnyBuffer pool, Indices query_starts, Indices page_table, Indices kv_lengths,
                  Indices first_visible, Indices tree_start, ffi::Buffer<ffi::U32> ancestors, float scale,
                  ffi::Result<Heads> out) {
  attention::Shape shape{
      .tokens = q.dimensions()[0],
      .heads = q.dimensions()[1],
      .head_size = q.dimensions()[2],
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

}  // namespace

#pragma GCC visibility push(default)

extern "C" void eaglejax_use_threads(int threads) { create_thread_pool(threads); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(eaglejax_project, project,
                              ffi::Ffi::Bind().Arg<Matrix>().RemainingArgs().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    eaglejax_project_packed, project_packed,
    ffi::Ffi::Bind().Arg<Matrix>().RemainingArgs().Attr<bool>("rounds_inputs").RemainingRets());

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

#pragma GCC visibility pop
