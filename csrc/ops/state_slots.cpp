#include "ops/state_slots.h"

#include <algorithm>

namespace octavo {
namespace {

enum UseField { kSource, kDestination, kAcceptedCount, kDraftCount, kUseFields };

}  // namespace

StateSlots::StateSlots(size_t slot_bytes, int max_drafts)
    : slot_floats(slot_bytes / sizeof(float)), max_drafts(max_drafts) {
  require(max_drafts >= 0, "the number of drafts cannot be negative");
}

void StateSlots::allocate(int slot_count) {
  require(slot_count >= 0, "the number of slots cannot be negative");
  memory_ = reserve_pages(slot_floats * sizeof(float) * slot_count, /*starts_small=*/true);
  kept_drafts_.assign(slot_count, 0);
}

void StateSlots::set_draft_count(int slot, int count) {
  require(slot >= 0 && slot < slot_count(), "a slot is outside the state slots");
  require(count >= 0 && count <= max_drafts, "a slot cannot keep that many drafts");
  kept_drafts_[slot] = count;
}

std::vector<StateChunk> StateSlots::begin_step(int rows, const Buffer& query_starts, const Buffer& uses) {
  const size_t sequences = uses.size() / kUseFields;
  require(uses.size() % kUseFields == 0 && query_starts.size() == sequences + 1, "each sequence needs a state use");
  const int32_t* starts = query_starts.integers();
  require(starts[0] == 0 && starts[sequences] == rows && std::is_sorted(starts, starts + sequences + 1),
          "the sequences must cover the rows in order");

  const int32_t *first_use = uses.integers(), *end_use = first_use + uses.size();
  std::vector<StateChunk> chunks;
  std::vector<int> destinations;
  for (const int32_t* use = first_use; use < end_use; use += kUseFields, ++starts) {
    const int source = use[kSource], destination = use[kDestination], count = starts[1] - starts[0];
    require(destination >= -1 && destination < slot_count(), "a destination is outside the state slots");
    if (destination < 0) {
      chunks.push_back({starts[0], count, nullptr, nullptr, 0, 0});
      continue;
    }
    require(source >= -1 && source < slot_count(), "a source is outside the state slots");
    require(use[kAcceptedCount] >= 0 && use[kAcceptedCount] <= (source < 0 ? 0 : kept_drafts_[source]),
            "a chunk accepts more drafts than its source has kept");
    require(use[kDraftCount] >= 0 && use[kDraftCount] <= std::min(count, max_drafts),
            "a chunk has more drafts than it has tokens, or than a slot can keep");
    chunks.push_back({starts[0], count, slot(source), slot(destination), use[kAcceptedCount], use[kDraftCount]});
    destinations.push_back(destination);
  }

  // Chunks run at the same time.
  std::sort(destinations.begin(), destinations.end());
  require(std::adjacent_find(destinations.begin(), destinations.end()) == destinations.end(),
          "two chunks have one destination");
  for (const int32_t* use = first_use; use < end_use; use += kUseFields) {
    require(use[kDestination] < 0 || use[kSource] == use[kDestination] ||
                !std::binary_search(destinations.begin(), destinations.end(), use[kSource]),
            "a chunk's source is another's destination");
  }
  for (const int32_t* use = first_use; use < end_use; use += kUseFields) {
    if (use[kDestination] >= 0) kept_drafts_[use[kDestination]] = use[kDraftCount];
  }
  return chunks;
}

}  // namespace octavo
