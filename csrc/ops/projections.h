// Matrices that multiply one input, cut into tasks. The ops decide which tasks run together.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "ops/low_rank.h"
#include "ops/matrix.h"

namespace octavo {

struct Projection {
  std::shared_ptr<const Matrix> matrix;
  std::vector<float> bias;  // empty for none
  std::shared_ptr<const Updates> updates = nullptr;
};

// What follows the products and their biases.
struct Epilogue {
  Activation activation = Activation::kIdentity;
  // Whether the first projection gates the second. Otherwise they lie side by side.
  bool is_gated = false;
  // A gate that takes the place of the activation.
  std::optional<ClampedSwiglu> clamped = std::nullopt;
};

class Projections {
 public:
  // One run: rows of input, and where they and their results lie.
  struct Rows {
    int count;
    uint8_t* prepared;  // count * row_bytes()
    float* output;      // [count][outputs()]
    // The rows are cut evenly into this many blocks, and each block meets each strip in a task.
    int blocks;
  };

  Projections(std::vector<Projection> projections, Epilogue epilogue);

  int inputs() const { return projections_[0].matrix->inputs(); }
  int outputs() const { return outputs_; }
  size_t row_bytes() const { return row_bytes_; }
  Workload workload(int rows) const;
  // The strips are in the order of the NUMA nodes that hold them.
  int strip_count() const { return strip_count_; }
  int node_count() const { return runs_.back().node + 1; }
  // An entry for each projection.
  const std::vector<const Updates*>& updates() const { return updates_; }

  // Makes at least `fewest_tasks`, if there are rows enough.
  Rows plan(int count, uint8_t* prepared, float* output, int fewest_tasks = 1) const;
  int task_count(const Rows& rows) const { return rows.blocks * strip_count(); }

  void prepare_row(const Rows& rows, int row, const float* input) const;
  // The weights of up to `tasks` tasks from this one on, as far as they lie together.
  WeightStream stream_from(int task, int tasks) const;
  // `updates` may be null.
  void multiply(const Kernels& kernels, const Rows& rows, int task, const UpdatePass* updates) const;

 private:
  // A strip is the output columns that one panel makes. These are the strips of one matrix on one node. A table of
  // single strips would itself come from memory, and stall the stream of weights.
  struct StripRun {
    int node, projection, first_panel, count, first_column;
  };
  struct Strip {
    int projection, panel, first_column;
    int run_length;  // of the strips that lie together from this one on
  };
  // Matrices that take the same prepared rows share them. The first of each kind represents it.
  struct Format {
    const Matrix* matrix;
    size_t bytes_before;  // in a row
  };

  Strip strip_of(int task) const;

  std::vector<Projection> projections_;
  Epilogue epilogue_;
  std::vector<const Updates*> updates_;
  std::vector<Format> formats_, format_of_;
  std::vector<StripRun> runs_;
  size_t row_bytes_ = 0;
  int outputs_ = 0, strip_count_ = 0;
};

}  // namespace octavo
