// The ops of a forward pass, and the weights and caches that they are bound to.
#include "ops/attention.h"
#include "ops/convolution.h"
#include "ops/delta_rule.h"
#include "ops/elementwise.h"
#include "ops/experts.h"
#include "ops/linear.h"
#include "ops/router.h"
#include "ops/rowwise.h"
#include "python/bindings.h"

namespace octavo {
namespace {

// No copy. The array keeps the memory mapped.
nb::ndarray<nb::numpy, uint8_t> view_rows(const Bytes& memory, size_t rows, size_t row_bytes) {
  const nb::capsule owner(new Bytes(memory), [](void* held) noexcept { delete static_cast<Bytes*>(held); });
  return {memory.get(), {rows, row_bytes}, owner};
}

void bind_weights(nb::module_& module) {
  nb::class_<Norm>(module, "Norm")
      .def(
          "__init__",
          [](Norm* self, const FloatList& weight, const std::optional<FloatList>& bias, float epsilon, bool centers) {
            require(!bias || bias->size() == weight.size(), "a norm's bias must match its weight");
            new (self) Norm{to_vector(weight), bias ? to_vector(*bias) : std::vector<float>{}, epsilon, centers};
          },
          "weight"_a, "bias"_a.none(), "epsilon"_a, "centers"_a);

  nb::class_<Projection>(module, "Projection")
      .def(
          "__init__",
          [](Projection* self, std::shared_ptr<const Matrix> matrix, const std::optional<FloatList>& bias,
             const std::optional<std::shared_ptr<const Updates>>& updates) {
            new (self) Projection{std::move(matrix), bias ? to_vector(*bias) : std::vector<float>{},
                                  updates.value_or(nullptr)};
          },
          "matrix"_a, "bias"_a.none(), "updates"_a = nb::none());
}

template <typename Gating>
std::shared_ptr<Op> experts_of(const std::vector<std::tuple<Projection, Projection, Projection>>& parts,
                               Gating gating) {
  std::vector<Expert> experts;
  for (const auto& [gate, up, down] : parts) experts.push_back({gate, up, down});
  return make_experts(std::move(experts), gating);
}

void bind_products(nb::module_& module) {
  module.def("embedding", make_embedding, "matrix"_a, "scale"_a, "first_row"_a = nb::none());
  module.def("linear", make_linear);
  module.def("gated_linear", make_gated_linear);
  nb::class_<RouterOptions>(module, "RouterOptions").def(nb::init<int, int, bool, bool, double, int, int>());
  module.def("router", make_router);
  nb::class_<ClampedSwiglu>(module, "ClampedSwiglu").def(nb::init<float, float>());
  module.def("experts", experts_of<Activation>);
  module.def("clamped_experts", experts_of<ClampedSwiglu>);
}

void bind_rows(nb::module_& module) {
  module.def("add", make_add);
  module.def("multiply", make_multiply);
  module.def("scale", make_scale);
  module.def("clamp", make_clamp);
  module.def("soft_cap", make_soft_cap);
  module.def("norm", make_norm);
  module.def("rotary_angles", make_rotary_angles);
  module.def("position_scales", make_position_scales);
  module.def("select_positions", make_select_positions);
  module.def("select_columns", make_select_columns);
  module.def("select_rows", make_select_rows);
  module.def("replace_rows", make_replace_rows);
  module.def("join_rows", make_join_rows);
}

void bind_attention(nb::module_& module) {
  nb::enum_<CacheType>(module, "CacheType")
      .value("float32", CacheType::kFloat32)
      .value("float16", CacheType::kFloat16)
      .value("int16", CacheType::kInt16)
      .value("float8_e4m3fn", CacheType::kFloat8E4m3)
      .value("float8_e5m2", CacheType::kFloat8E5m2);

  nb::class_<KvCache>(module, "KvCache")
      .def(nb::init<CacheType, int, int, int, float, float, int>(), "type"_a, "heads"_a, "head_size"_a, "block_size"_a,
           "key_scale"_a, "value_scale"_a, "group"_a)
      .def_prop_ro("block_bytes", &KvCache::block_bytes)
      .def("allocate", &KvCache::allocate)
      .def("memory",
           [](const KvCache& cache) { return view_rows(cache.memory(), cache.block_count(), cache.block_bytes()); })
      .def("share_memory", &KvCache::share_memory)
      .def("release", &KvCache::release);
  module.attr("MAX_HEAD_SIZE") = kMaxHeadSize;

  module.def("rope_and_cache", make_rope_and_cache);
  module.def("rotate_queries", make_rotate_queries, "heads"_a, "head_size"_a, "norm"_a.none());
  nb::class_<AttentionOptions>(module, "AttentionOptions")
      .def(nb::init<int, float, int, float, bool, bool, std::vector<float>>());
  module.def("paged_attention", make_paged_attention, "cache"_a, "options"_a, "takes_rows"_a);
  module.def("packed_attention", make_packed_attention);
}

void bind_states(nb::module_& module) {
  nb::class_<StateSlots>(module, "StateSlots")
      .def(nb::init<size_t, int>(), "slot_bytes"_a, "max_drafts"_a)
      .def("allocate", &StateSlots::allocate)
      .def("set_draft_count", &StateSlots::set_draft_count)
      .def("memory", [](const StateSlots& slots) {
        return view_rows(slots.memory(), slots.slot_count(), slots.slot_floats * sizeof(float));
      });
  module.def("convolution", make_convolution);
  nb::class_<DeltaRuleShape>(module, "DeltaRuleShape").def(nb::init<int, int, int, int, bool>());
  module.def("delta_rule", make_delta_rule);
}

}  // namespace

void bind_ops(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("identity", Activation::kIdentity)
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("quick_gelu", Activation::kQuickGelu)
      .value("relu", Activation::kRelu)
      .value("sigmoid", Activation::kSigmoid);
  bind_weights(module);
  bind_products(module);
  bind_rows(module);
  bind_attention(module);
  bind_states(module);
}

}  // namespace octavo
