// Decodes the blocks of a file's format straight into a panel, knowing the format only from samples.
#pragma once

#include "ops/matrix_layout.h"
#include "ops/transposition.h"

namespace octavo {

// A format in which each decoded bit is a stored bit, or the exclusive or of several, and perhaps inverted.
// Each block of a row lies in one or more pieces, such as its codes and its scale.
class BlockFormat {
 public:
  // `decode` reads up to this far on both sides of a row.
  static constexpr int kMargin = kStripBytes;
  static constexpr int kMostPieces = 2;

  // Each row of `samples` is one decoded block: first the one of zeros, and then one for each stored bit, in which
  // only that bit is set. It keeps nothing of the caller's.
  BlockFormat(MatrixSource samples, std::vector<int> piece_bytes);

  const std::vector<int>& piece_bytes() const { return piece_bytes_; }
  // Floats are stored as they are, and need no `decode`.
  bool is_plain() const { return form_.planes.empty(); }
  // A matrix of this format, without its data.
  MatrixSource describe(int rows, int blocks) const;
  // The rows from `lanes` on must hold zeros. Returns whether every scale is finite.
  bool decode(const PanelRows* pieces, int lanes, int blocks, const PanelLayout& layout, uint8_t* panel) const;

 private:
  // Some bits of one of a block's words, moved left or right.
  struct Term {
    int word, shift;
    uint32_t mask;
  };
  // What stays together when outputs are interleaved: its terms and `inverted`, joined by exclusive or.
  struct Element {
    // A plane's index, or their count for the codes.
    int table;
    // Among a block's bytes in that table.
    int start, bytes, block_bytes;
    uint32_t inverted;
    // The bits that are all set in a number that is not finite, or 0.
    uint32_t exponent;
    std::vector<Term> terms;
  };

  std::vector<Element> find_elements(int lead) const;
  std::vector<Term> find_terms(const ByteRows& table, int start, int bytes, int lead) const;

  MatrixSource form_;
  const std::vector<int> piece_bytes_;
  // A piece's first word starts this many bytes before it, so that the fewest fields straddle two words.
  int lead_ = 0;
  std::vector<Element> elements_;
};

}  // namespace octavo
