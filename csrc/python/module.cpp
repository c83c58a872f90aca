// The Python face of the kernels. It takes plain buffers, and never links to PyTorch.
#include "ops/collectives.h"
#include "ops/low_rank.h"
#include "ops/sampler.h"
#include "python/bindings.h"
#include "runtime/bandwidth.h"
#include "runtime/tape.h"

namespace octavo {
namespace {

// Lets Python take a turn inside a tape. The function gets the input, and the buffer to fill.
class Callback : public Op {
 public:
  explicit Callback(nb::callable function) : Op("callback", 1, 1), function_(std::move(function)) {}

  void run(Context&, const Inputs& inputs, const Outputs& outputs) const override {
    // This cannot deadlock, since nobody waits for the context while holding the GIL.
    nb::gil_scoped_acquire acquire;
    function_(nb::cast(inputs[0], nb::rv_policy::reference), nb::cast(outputs[0], nb::rv_policy::reference));
  }

 private:
  const nb::callable function_;
};

template <typename T>
std::vector<T> vector_field(nb::handle object, const char* name) {
  return to_vector(nb::cast<Array<T, 1>>(object.attr(name)));
}

SampleRequest to_sample_request(nb::handle object) {
  SampleRequest request{};
  request.row = nb::cast<int>(object.attr("row"));
  request.temperature = nb::cast<float>(object.attr("temperature"));
  request.top_k = nb::cast<int>(object.attr("top_k"));
  request.top_p = nb::cast<double>(object.attr("top_p"));
  request.min_p = nb::cast<double>(object.attr("min_p"));
  request.uniform = nb::cast<double>(object.attr("uniform"));
  if (nb::object bias = object.attr("bias"); !bias.is_none()) {
    request.biased_ids = vector_field<int32_t>(bias, "token_ids");
    request.biases = vector_field<float>(bias, "values");
  }
  if (nb::object penalties = object.attr("penalties"); !penalties.is_none()) {
    request.penalised_ids = vector_field<int32_t>(penalties, "token_ids");
    request.penalties = vector_field<float>(penalties, "values");
    request.repetition_penalty = nb::cast<float>(penalties.attr("repetition"));
  }
  if (!object.attr("allowed_bits").is_none()) request.allowed_bits = vector_field<int32_t>(object, "allowed_bits");
  return request;
}

void bind_runtime(nb::module_& module) {
  module.def("usable_instruction_sets", usable_instruction_sets);

  nb::class_<Place>(module, "Place").def(nb::init<int, std::vector<int>>(), "node"_a, "processors"_a);
  nb::class_<Simulation>(module, "Simulation")
      .def(nb::init<int, double>(), "thread_count"_a, "bandwidth"_a)
      .def_ro("jobs", &Simulation::jobs)
      .def_ro("tasks", &Simulation::tasks)
      .def_ro("narrow_jobs", &Simulation::narrow_jobs)
      .def_ro("bytes_read", &Simulation::bytes_read)
      .def_ro("spent_seconds", &Simulation::spent_seconds)
      .def_ro("computing_seconds", &Simulation::computing_seconds)
      .def_ro("seconds", &Simulation::seconds);

  nb::class_<Context>(module, "Context")
      .def(nb::init<const std::string&, int, const std::vector<Place>&>(), "instruction_set"_a, "thread_count"_a,
           "places"_a = nb::list())
      .def(
          "simulate",
          [](Context& context, std::optional<Simulation> simulation) {
            Working working(context);
            return context.pool.simulate(simulation);
          },
          "simulation"_a.none())
      .def_prop_ro("progress", [](const Context& context) { return context.pool.progress(); })
      .def("release_scratch",
           [](Context& context) {
             Working working(context);
             context.release_scratch();
           })
      .def("seconds_by_op",
           [](Context& context) {
             Working working(context);
             return context.clock.seconds_by_op();
           })
      .def("take_workload",
           [](Context& context) {
             Working working(context);
             const Workload taken = std::exchange(context.workload, {});
             return std::tuple{taken.bytes, std::vector<double>(taken.products.begin(), taken.products.end())};
           })
      .def("poison", [](Context& context) {
        Working working(context);
        context.shared_scratch.poison();
        context.low_rank_scratch.poison();
        for (Scratch& scratch : context.thread_scratch) scratch.poison();
        for (Buffer& buffer : context.op_buffers) buffer.poison();
      });

  module.def(
      "read_bandwidth",
      [](Context& context, size_t bytes, double seconds) {
        Working working(context);
        return read_bandwidth(context, bytes, seconds);
      },
      "context"_a, "bytes"_a = size_t{1} << 30, "seconds"_a = 1.0);

  nb::class_<Buffer>(module, "Buffer")
      .def(nb::init<>())
      .def_prop_ro("rows", &Buffer::rows)
      .def_prop_ro("width", &Buffer::width)
      .def("write_integers",
           [](Buffer& buffer, const Array<int32_t, 1>& values) {
             std::copy_n(values.data(), values.size(), buffer.resize_integers(int(values.size()), 1));
           })
      .def("write_floats",
           [](Buffer& buffer, const Array<float, 2>& values) {
             std::copy_n(values.data(), values.size(),
                         buffer.resize_floats(int(values.shape(0)), int(values.shape(1))));
           })
      .def("read_integers",
           [](const Buffer& buffer) {
             return std::vector<int32_t>(buffer.integers(), buffer.integers() + buffer.size());
           })
      .def(
          "read_floats",
          [](const Buffer& buffer, const nb::ndarray<float, nb::c_contig, nb::device::cpu>& target) {
            require(target.size() == buffer.size(), "the target does not match the buffer");
            std::copy_n(buffer.floats(), buffer.size(), target.data());
          },
          "target"_a.noconvert());

  nb::class_<Op>(module, "Op")
      .def_ro("output_count", &Op::output_count)
      .def("run", [](const Op& op, Context& context, const Inputs& inputs) {
        require(int(inputs.size()) == op.input_count, "wrong number of inputs for this op");
        for (const Buffer* input : inputs) require(input != nullptr, "an op's input is missing");
        Working working(context, op.name);
        std::vector<std::shared_ptr<Buffer>> results;
        Outputs outputs;
        for (int i = 0; i < op.output_count; ++i)
          outputs.push_back(results.emplace_back(std::make_shared<Buffer>(context.spare_pages)).get());
        op.run(context, inputs, outputs);
        return results;
      });

  nb::class_<Tape>(module, "Tape")
      .def(nb::init<int, int>(), "input_count"_a, "slot_count"_a)
      .def("append", &Tape::append)
      .def("slot", &Tape::slot)
      .def("release_scratch", &Tape::release_scratch)
      .def("poison", &Tape::poison)
      .def("run", [](Tape& tape, Context& context, const Inputs& inputs) {
        Working working(context);
        tape.run(context, inputs);
      });
}

template <typename Stored>
void load_update(Updates& updates, Context& context, Arena& arena, int slot, const Array<Stored, 2>& down,
                 const Array<Stored, 2>& up, float scale) {
  require(down.shape(0) == up.shape(1), "the halves of an update must have one rank");
  Working working(context);
  updates.load(slot, std::make_shared<LowRank>(arena, down.data(), up.data(), scale, int(down.shape(0)),
                                               int(up.shape(0)), int(down.shape(1))));
}

void bind_adapters(nb::module_& module) {
  nb::class_<Arena>(module, "Arena").def(nb::init<>());
  nb::class_<AdapterRows>(module, "AdapterRows")
      .def(nb::init<int>(), "slot_count"_a)
      .def("assign", [](AdapterRows& rows, Context& context, const Array<int32_t, 1>& slots) {
        Working working(context);
        rows.assign(slots.data(), int(slots.size()));
      });

  nb::class_<Updates>(module, "Updates")
      .def(nb::init<std::shared_ptr<const AdapterRows>, int, int>(), "rows"_a, "outputs"_a, "inputs"_a)
      .def("load", load_update<float>)
      .def("load_float16", load_update<uint16_t>)
      .def("clear", [](Updates& updates, Context& context, int slot) {
        Working working(context);
        updates.load(slot, nullptr);
      });
}

void bind_collectives(nb::module_& module) {
  using Memory = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  nb::class_<Exchange>(module, "Exchange")
      .def(
          "__init__",
          [](Exchange* self, const Memory& memory, int rank, int size) {
            // The deleter's copy of the array keeps the memory mapped.
            new (self) Exchange(Bytes(memory.data(), [memory](uint8_t*) {}), memory.size(), rank, size);
          },
          "memory"_a.noconvert(), "rank"_a, "size"_a);
  module.def("sum_over", make_sum_over);
  module.def("join_columns", make_join_columns);
  module.def("callback", [](nb::callable function) -> std::shared_ptr<Op> {
    return std::make_shared<Callback>(std::move(function));
  });
}

void bind_sampler(nb::module_& module) {
  module.def("sample", [](Context& context, const Buffer& logits, nb::sequence objects) {
    std::vector<SampleRequest> requests;
    for (nb::handle object : objects) requests.push_back(to_sample_request(object));
    Working working(context, "sample");
    return sample(context, logits, requests);
  });
  module.def("logprobs", [](Context& context, const Buffer& logits,
                            const std::vector<std::tuple<int, int, int>>& asked) {
    std::vector<LogprobQuery> queries;
    for (const auto& [row, token_id, top_count] : asked) queries.push_back({row, token_id, top_count});
    Working working(context, "logprobs");
    std::vector<std::tuple<float, int, std::vector<int32_t>, std::vector<float>>> results;
    for (Logprobs& found : logprobs(context, logits, queries)) {
      results.emplace_back(found.logprob, found.rank, std::move(found.top_token_ids), std::move(found.top_logprobs));
    }
    return results;
  });
}

}  // namespace
}  // namespace octavo

NB_MODULE(_native, module) {
  // Engines that are still open at exit are not leaks.
  nanobind::set_leak_warnings(false);
  octavo::bind_runtime(module);
  octavo::bind_adapters(module);
  octavo::bind_matrices(module);
  octavo::bind_ops(module);
  octavo::bind_collectives(module);
  octavo::bind_sampler(module);
}
