"""Where a conversation's turns lie among its tokens."""

import re

import pytest

from octavo.engine.turns import TurnFinder

CONTROL = r"(<[^<>]*>)"
# The opening of a user's turn, that of a reply, and a call with its result.
FORMATS = {
    "qwen": (
        "<|im_start|>user\n",
        "<|im_end|>\n<|im_start|>assistant\n",
        "<tool_call>f</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\n{}</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n",
    ),
    "gemma": (
        "<|turn>user\n",
        "<turn|>\n<|turn>model\n",
        "<|tool_call>f<tool_call|><|tool_response>{}<tool_response|>",
    ),
    "named roles": ("<|user|>\n", "<|assistant|>\n", "f<|tool|>\n{}<|assistant|>\n"),
}


class Pieces:
    """A tokenizer whose tokens are the control tokens of a text, and the stretches between them."""

    def __init__(self, text):
        self.pieces = [piece for piece in re.split(CONTROL, text) if piece]
        self.added_tokens = {index: piece for index, piece in enumerate(self.pieces) if re.match(CONTROL, piece)}

    def token_bytes(self, token_id):
        return self.pieces[token_id].encode()


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("result", "call_count"), [("User not found", 2), ("Done", 600)])
def test_the_users_last_message_is_found_behind_a_loop_of_tool_calls(name, result, call_count):
    user, reply, call = FORMATS[name]
    start = f"Be brief.{user}Hi{reply}Hello{user}Look it up{reply}"
    tokenizer = Pieces(start + call.format(result) * call_count)
    points = TurnFinder(tokenizer).find_branch_points(list(range(len(tokenizer.pieces))))
    assert points[:2] == (1, len(Pieces(start).pieces) - 2)
