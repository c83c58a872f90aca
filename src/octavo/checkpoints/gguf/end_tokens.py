"""The tokens that end a reply. Converters keep only one, so the others are known by their text, as in llama.cpp."""

from __future__ import annotations

from collections.abc import Collection

# Whatever their type in the file, which old converters got wrong.
_ENDS = frozenset(
    (
        *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|ifm|im_end|>"),
        *("<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
        *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>"),
        *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<｜end▁of▁sentence｜>"),
        # These end the middle that a code model fills in.
        *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<|fim_repo|>", "<fim-repo>", "<|repo_name|>", "<reponame>"),
        "<|file_sep|>",
    )
)
# Only as control tokens. To Qwen and Gemma, </s> is the tag of HTML.
CONTROL_ENDS = frozenset(("</s>", "<PAD>", "[PAD]", "<REPO>"))
# Beside either pair, <|end|> closes one of the several messages of a reply.
_MESSAGE_ENDS = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})


def certain_ends(tokens: Collection[str]) -> frozenset[str]:
    found = _ENDS.intersection(tokens)
    return found - {"<|end|>"} if any(pair <= found for pair in _MESSAGE_ENDS) else found
