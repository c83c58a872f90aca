#include "ops/projections.h"

namespace octavo {
namespace {

// A block of prepared rows stays in the second-level cache while the panels stream past.
constexpr size_t kBlockBytes = 768 << 10;
// With fewer, unpacking a panel again would cost more than the block's cache misses.
constexpr int kFewestRows = 96;
constexpr int kMostRows = 192;

}  // namespace

Projections::Projections(std::vector<Projection> projections, Epilogue epilogue)
    : projections_(std::move(projections)), epilogue_(epilogue) {
  require(!projections_.empty(), "a linear op needs a matrix");
  require(!epilogue.clamped || epilogue.clamped->limit > 0, "a SwiGLU's limit must be positive");
  for (Projection& projection : projections_) {
    const Matrix& matrix = *projection.matrix;
    require(matrix.inputs() == inputs(), "fused matrices must take the same input");
    require(!epilogue.is_gated || matrix.outputs() == projections_[0].matrix->outputs(),
            "gate and up must be the same size");
    const Updates* updates = updates_.emplace_back(projection.updates.get());
    require(!updates || (updates->outputs == matrix.outputs() && updates->inputs == matrix.inputs()),
            "updates must have the shape of their matrix");

    const auto same = std::find_if(formats_.begin(), formats_.end(),
                                   [&](const Format& format) { return format.matrix->takes_same_rows(matrix); });
    const bool is_new = same == formats_.end();
    format_of_.push_back(is_new ? formats_.emplace_back(Format{&matrix, row_bytes_}) : *same);
    if (is_new) row_bytes_ += matrix.row_bytes();

    if (projection.bias.empty()) continue;
    require(int(projection.bias.size()) == matrix.outputs(), "a bias must have a value for each output");
    projection.bias.resize(size_t(matrix.panel_count()) * kPanelWidth);
  }
  for (int index = 0; index < (epilogue.is_gated ? 1 : int(projections_.size())); ++index) {
    const Matrix& matrix = *projections_[index].matrix;
    for (int panel = 0; panel < matrix.panel_count(); ++panel) {
      const int node = matrix.part_of(panel);
      if (panel == 0 || node != runs_.back().node)
        runs_.push_back({node, index, panel, 0, outputs_ + panel * kPanelWidth});
      ++runs_.back().count;
    }
    outputs_ += matrix.outputs();
    strip_count_ += matrix.panel_count();
  }
  std::stable_sort(runs_.begin(), runs_.end(), [](const StripRun& a, const StripRun& b) { return a.node < b.node; });
}

Workload Projections::workload(int rows) const {
  Workload sum;
  for (const Projection& projection : projections_) sum += projection.matrix->workload(rows);
  return sum;
}

Projections::Rows Projections::plan(int count, uint8_t* prepared, float* output, int fewest_tasks) const {
  const int for_cache = ceil_div(count, int(std::clamp<size_t>(kBlockBytes / row_bytes_, kFewestRows, kMostRows)));
  const int for_threads = std::min(ceil_div(fewest_tasks, strip_count()), count / 16);
  return {count, prepared, output, std::max(for_cache, for_threads)};
}

void Projections::prepare_row(const Rows& rows, int row, const float* input) const {
  for (const Format& format : formats_) {
    format.matrix->prepare_row(input, row, rows.count, rows.prepared + rows.count * format.bytes_before);
  }
}

Projections::Strip Projections::strip_of(int task) const {
  const StripRun* run = runs_.data();
  int place = task % strip_count();
  for (; place >= run->count; ++run) place -= run->count;
  return {run->projection, run->first_panel + place, run->first_column + place * kPanelWidth, run->count - place};
}

WeightStream Projections::stream_from(int task, int tasks) const {
  const auto [projection, panel, first_column, run_length] = strip_of(task);
  const Matrix& matrix = *projections_[projection].matrix;
  const size_t panels = std::min(tasks, run_length);
  if (!epilogue_.is_gated) return {matrix.panel_start(panel), nullptr, panels * matrix.panel_bytes()};
  const Matrix& up = *projections_[1].matrix;
  return {matrix.panel_start(panel), up.panel_start(panel), panels * std::min(matrix.panel_bytes(), up.panel_bytes())};
}

void Projections::multiply(const Kernels& kernels, const Rows& rows, int task, const UpdatePass* updates) const {
  const Strip strip = strip_of(task);
  const int panel = strip.panel;
  const int columns = std::min(kPanelWidth, projections_[strip.projection].matrix->outputs() - panel * kPanelWidth);
  const int64_t block = task / strip_count();
  const int first = int(rows.count * block / rows.blocks), end = int(rows.count * (block + 1) / rows.blocks);
  // Returns the strip's bias.
  const auto project = [&](int index, float* sums) {
    const Projection& projection = projections_[index];
    projection.matrix->multiply(panel, rows.prepared + rows.count * format_of_[index].bytes_before, rows.count, first,
                                end, sums);
    if (updates) updates->add_to_panel(index, panel, first, end, sums);
    return projection.bias.empty() ? nullptr : projection.bias.data() + panel * kPanelWidth;
  };
  alignas(64) float sums[kMostRows * kPanelWidth], factors[kMostRows * kPanelWidth];
  const float* bias = project(strip.projection, sums);
  const float* factor_bias = epilogue_.is_gated ? project(1, factors) : nullptr;
  float* output = rows.output + size_t(first) * outputs_ + strip.first_column;
  if (!epilogue_.clamped) {
    return kernels.finish_panel(sums, bias, epilogue_.activation, epilogue_.is_gated ? factors : nullptr, factor_bias,
                                end - first, columns, output, outputs_);
  }
  for (int at = 0; at < (end - first) * kPanelWidth; at += kPanelWidth, output += outputs_) {
    if (bias) kernels.add(sums + at, bias, kPanelWidth, sums + at);
    if (factor_bias) kernels.add(factors + at, factor_bias, kPanelWidth, factors + at);
    kernels.clamped_swiglu(sums + at, factors + at, *epilogue_.clamped, columns, output);
  }
}

}  // namespace octavo
