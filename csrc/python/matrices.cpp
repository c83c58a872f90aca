#include "ops/matrix.h"
#include "ops/stored_rows.h"
#include "python/bindings.h"

namespace octavo {
namespace {

ByteRows byte_rows(const Array<uint8_t, 2>& array) { return {array.data(), int(array.shape(0)), array.shape(1)}; }

using Planes = std::vector<std::tuple<Role, ScalarType, int, Array<uint8_t, 2>>>;
using OptionalList = std::optional<Array<int32_t, 1>>;

MatrixSource matrix_source(Encoding encoding, int inputs, const Array<uint8_t, 2>& codes, const Planes& planes,
                           int zero_point, const std::vector<float>& table, const OptionalList& input_order,
                           const OptionalList& codebook) {
  MatrixSource source{encoding, inputs, byte_rows(codes), {}, zero_point, table, {}};
  for (const auto& [role, type, size, values] : planes) source.planes.push_back({role, type, size, byte_rows(values)});
  if (input_order) source.input_order = to_vector(*input_order);
  if (codebook) source.codebook = to_vector(*codebook);
  return source;
}

}  // namespace

void bind_matrices(nb::module_& module) {
  nb::enum_<Encoding>(module, "Encoding")
      .value("float32", Encoding::kFloat32)
      .value("float16", Encoding::kFloat16)
      .value("bfloat16", Encoding::kBfloat16)
      .value("float8_e4m3fn", Encoding::kFloat8)
      .value("int4", Encoding::kInt4)
      .value("int5", Encoding::kInt5)
      .value("int6", Encoding::kInt6)
      .value("int8", Encoding::kInt8)
      .value("table4", Encoding::kTable4)
      .value("int1", Encoding::kInt1)
      .value("int2", Encoding::kInt2)
      .value("int3", Encoding::kInt3)
      .value("codebook", Encoding::kCodebook);
  nb::enum_<ScalarType>(module, "ScalarType")
      .value("float32", ScalarType::kFloat32)
      .value("float16", ScalarType::kFloat16)
      .value("bfloat16", ScalarType::kBfloat16)
      .value("int8", ScalarType::kInt8)
      .value("uint8", ScalarType::kUint8)
      .value("e4m3", ScalarType::kE4m3)
      .value("e8m0", ScalarType::kE8m0)
      .value("uint4", ScalarType::kUint4);
  nb::enum_<Role>(module, "Role")
      .value("scale", Role::kScale)
      .value("offset", Role::kOffset)
      .value("zero_point", Role::kZeroPoint);

  nb::exception<ReadError>(module, "ReadError");
  nb::class_<BlockFormat>(module, "BlockFormat")
      .def(
          "__init__",
          [](BlockFormat* self, std::vector<int> piece_bytes, Encoding encoding, int inputs,
             const Array<uint8_t, 2>& codes, const Planes& planes, int zero_point, const std::vector<float>& table,
             const OptionalList& input_order, const OptionalList& codebook) {
            new (self)
                BlockFormat(matrix_source(encoding, inputs, codes, planes, zero_point, table, input_order, codebook),
                            std::move(piece_bytes));
          },
          "piece_bytes"_a, "encoding"_a, "inputs"_a, "codes"_a, "planes"_a = nb::list(), "zero_point"_a = 0,
          "table"_a = nb::list(), "input_order"_a = nb::none(), "codebook"_a = nb::none())
      .def(
          "read",
          [](const BlockFormat& self, Context& context,
             const std::vector<std::tuple<intptr_t, uint64_t, uint64_t>>& pieces, int rows, int blocks,
             const OptionalList& order) {
            StoredRows stored{self, {}, rows, blocks, {}};
            for (const auto& [file, start, row_stride] : pieces) stored.pieces.push_back({file, start, row_stride});
            if (order) stored.order = to_vector(*order);
            Working working(context);
            return new Matrix(context, stored.source());
          },
          "context"_a, "pieces"_a, "rows"_a, "blocks"_a, "order"_a = nb::none(), nb::rv_policy::take_ownership);

  nb::class_<Matrix>(module, "Matrix", nb::is_weak_referenceable())
      .def(
          "__init__",
          [](Matrix* self, Context& context, Encoding encoding, int inputs, const Array<uint8_t, 2>& codes,
             const Planes& planes, int zero_point, const std::vector<float>& table, const OptionalList& input_order,
             const OptionalList& codebook) {
            MatrixSource source =
                matrix_source(encoding, inputs, codes, planes, zero_point, table, input_order, codebook);
            Working working(context);
            new (self) Matrix(context, std::move(source));
          },
          "context"_a, "encoding"_a, "inputs"_a, "codes"_a, "planes"_a = nb::list(), "zero_point"_a = 0,
          "table"_a = nb::list(), "input_order"_a = nb::none(), "codebook"_a = nb::none())
      .def_prop_ro("nbytes", &Matrix::bytes);
}

}  // namespace octavo
