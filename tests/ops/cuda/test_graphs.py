from contextlib import contextmanager
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from octavo import EngineArgs
from octavo.ops.choice import ModelNeeds, choose
from octavo.ops.cuda.backend import CudaOps
from octavo.ops.cuda.graph_recording import CudaGraphRecorder
from octavo.ops.cuda.graphs import StepProgram
from octavo.ops.cuda.target import Target
from octavo.ops.interface import Batch, StepLimits
from tests.support.cuda import needs_gpu
from tests.support.machines import T4, machine
from tests.support.simulated_gpus import SimulatedRecorder


def make_program(target, forward, recorder, all_agree=bool):
    return StepProgram(forward, target.device, StepLimits(4, 1), lambda *_: None, lambda: recorder, all_agree)


def step(token_id=5, rows=(0, 1, 2), uses=()):
    lists = [token_id] * 3, [0] * 3, [0, 16, 32], range(4), [1] * 3, range(4), range(3), rows, uses, [1] * 3
    return Batch(*(np.array(values, np.int32) for values in lists))


def test_padding_has_no_state_and_names_no_output_row_twice(target):
    recorder = SimulatedRecorder()
    program = make_program(target, lambda own: torch.cat([own.output_rows, own.state_uses, own.visible_ends]), recorder)
    for rows, padded_rows in [([0, 1, 2], [0, 1, 2, 3]), ([0, 2], [0, 2, 1, 3]), ([], [0, 1, 2, 3])]:
        uses = list(range(len(rows), len(rows) + 12))
        assert program(step(rows=rows, uses=uses)).tolist() == [*padded_rows, *uses, -1, -1, 0, 0]
    assert len(recorder.replays) == 2


def test_a_graph_that_keeps_its_first_inputs_is_dropped_before_its_result_is_used(target, caplog):
    replay = Mock()
    recorder = Mock(record=lambda run: (replay, run()))
    program = make_program(target, lambda batch: batch.token_ids.float(), recorder)
    assert [program(step(token_id))[0].item() for token_id in (5, 6, 7)] == [5, 6, 7]
    assert replay.call_count == 1
    assert caplog.text.count("without CUDA graphs, because one failed its check against an eager step") == 1


def test_a_graph_is_checked_once_and_never_on_a_step_that_changes_a_state_in_place(target):
    forward, counts = Mock(side_effect=lambda batch: batch.token_ids.float()), []
    program = make_program(target, forward, SimulatedRecorder())
    for source in (-1, 0, 3, 3):
        forward.reset_mock()
        program(step(uses=[source, 0, 0, 0, -1, 1, 0, 0, -1, 2, 0, 0]))
        counts.append(forward.call_count)
    assert counts == [1, 1, 2, 1]


def test_a_rank_replays_nothing_once_its_peer_has_failed_to_record(target, caplog):
    recorder = SimulatedRecorder()
    program = make_program(target, lambda batch: batch.token_ids.float(), recorder, lambda own: False)
    assert [len(program(step())) for _ in range(2)] == [4, 3]
    assert not recorder.replays
    assert "one failed on another rank" in caplog.text


@pytest.mark.parametrize("fails_in", ["the step", "capture_end"])
def test_a_failed_capture_is_ended_and_leaves_its_stream(monkeypatch, fails_in):
    @contextmanager
    def on_stream(stream):
        calls.enter()
        try:
            yield
        finally:
            calls.leave()

    calls = Mock()
    calls.capture_end.side_effect = [RuntimeError("capture_end"), None]
    for name in ("graph_pool_handle", "Stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: calls)
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", calls.end_pool, raising=False)
    with pytest.raises(RuntimeError, match=fails_in):
        CudaGraphRecorder(torch.device("cpu")).record(
            Mock(side_effect=[RuntimeError(fails_in) if " " in fails_in else 0])
        )
    capture = ["enter", "capture_begin", "capture_end", "leave"]
    assert [call[0] for call in calls.mock_calls] == [*capture, "end_pool", *capture]


@needs_gpu
def test_pytorch_works_after_a_capture_that_waited_for_the_gpu(target):
    recorder, x = CudaGraphRecorder(target.device), torch.ones(4, device=target.device)
    stream = torch.cuda.current_stream()
    with pytest.raises(RuntimeError):
        recorder.record(lambda: x + x.sum().item())
    assert torch.cuda.current_stream() == stream
    torch.cuda.empty_cache()
    assert torch.rand(4, device=target.device).lt(1).all()
    replay, result = recorder.record(lambda: x + 1)
    replay()
    assert result.tolist() == [2] * 4


def test_a_programs_lists_reach_the_gpu_with_no_wait():
    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if function is torch.ops.aten._to_copy.default:
                waits.append(not options.get("non_blocking"))
            return function(*arguments, **options or {})

    waits, choice = [], choose(EngineArgs("m"), machine(T4), ModelNeeds([], [], torch.float16, False, False))
    ops = CudaOps(Target(torch.device("meta"), torch.float16, 75, 0, 1), choice, eager=True)
    with Copies():
        assert ops.program(lambda rows: rows, 1)(np.arange(3, dtype=np.int32)).is_meta
    assert waits == [False]
