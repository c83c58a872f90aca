import io

import pytest

from octavo.executor.distributed.pipes import PROGRESS, read_message, write_message


@pytest.mark.parametrize("size", [5, 300, 200_000])
def test_a_message_that_is_cut_off_reads_as_the_end(size):
    written, message = io.BytesIO(), b"x" * size
    write_message(written, PROGRESS)
    start = written.tell()
    write_message(written, message)
    whole = written.getvalue()
    for end in {*range(start, start + 16), *range(len(whole) - 6, len(whole) + 1)}:
        pipe = io.BufferedReader(io.BytesIO(whole[:end]))
        assert read_message(pipe) == PROGRESS
        assert read_message(pipe) == (message if end >= len(whole) else None)
