import asyncio
import json
import runpy
import sys

import pytest
from anthropic.types import Message

from octavo.cli.batch_files import ResultFile, read_entries, write_result
from octavo.cli.main import main
from octavo.cli.run_batch import answer_all
from octavo.errors import ConfigurationError, EngineDeadError


def request(custom_id, prompt="a", **body):
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, **body}
    line = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}
    return json.dumps(line, ensure_ascii=False)


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def echo_run(source, target, model="m"):
    """A run that answers each request with its line, last first. Returns the custom ids that it ran."""
    entries = read_entries(str(source))
    results = ResultFile(str(target), str(source), entries)
    pending = results.pending([model], lambda entry: {"weights": "same"})
    with results.appending() as file:
        for entry in reversed(pending):
            write_result(file, entry, 200, {"model": model, "text": entry.text}, {"weights": "same"})
    return [entry.custom_id for entry in pending]


def test_bad_lines_stop_nothing_and_a_rerun_does_only_what_failed(tiny_llama, files, monkeypatch, caplog):
    source, target = files
    lines = [request("long", max_tokens=20), "{oops", "", request(None), request("twin"), request("twin", "b")]
    lines += [request("hot", temperature=-1), request("lost").replace("/v1/completions", "/v1/other"), "[]"]
    source.write_bytes("\n".join(lines).encode() + b"\n" + request("latin", "é").encode("latin-1"))
    flags = ["--model", tiny_llama, "-i", str(source), "-o", str(target), "--num-threads=1", "--max-model-len=64"]
    assert main(["run-batch", *flags]) == 0
    first = [json.loads(line) for line in target.read_bytes().splitlines()]
    assert [line["custom_id"] for line in first] == ["long", None, None, "twin", "twin", "hot", "lost", None, "latin"]
    assert [index for index, line in enumerate(first) if line["error"] is None] == [0, 3, 4]
    assert first[3]["response"]["body"]["object"] == "text_completion"
    assert "Line 4 needs a `custom_id`" in first[2]["error"]["message"]
    assert "6 of the 9 requests failed" in caplog.text

    source.write_bytes(source.read_bytes().replace(b'"temperature": -1', b'"temperature": 0'))
    monkeypatch.setattr(sys, "argv", ["run_batch", *flags])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("octavo.entrypoints.openai.run_batch", run_name="__main__")
    second = [json.loads(line) for line in target.read_bytes().splitlines()]
    assert second.pop(5)["response"]["body"]["choices"] == first[3]["response"]["body"]["choices"]
    assert second == first[:5] + first[6:]


def test_rerun_completes_a_file_that_was_cut(files, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    source, target = files
    source.write_text("\n".join([request("a", "龘\u2028"), request("b"), request("b")]), "utf-8")
    echo_run(source, target)
    whole = target.read_bytes()
    assert len(whole.decode().splitlines()) == 3
    # Near each end of a line, and inside a character.
    for length in (length for length in range(len(whole) + 1) if {*whole[: length + 2][-5:]} & {*"\n龘".encode()}):
        target.write_bytes(whole[:length])
        assert echo_run(source, target) == ["a", "b", "b"][whole[: length + 1].count(b"\n") :]
        assert target.read_bytes() == whole


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_saved_another_way_hold_the_same_requests(files, encoding):
    source, target = files
    source.write_text(f"{request('é')}\n{request('b')}", "utf-8")
    assert echo_run(source, target) == ["é", "b"]
    for path in files:
        path.write_text("\n" + path.read_text("utf-8").replace("\n", "\n \n"), encoding, newline="\r\n")
    assert echo_run(source, target) == []
    requests = [json.loads(request(name)) for name in "éb"]
    source.write_text("\n".join(json.dumps(line, sort_keys=True) for line in requests), encoding)
    assert echo_run(source, target) == []
    source.write_text(json.dumps(requests, indent=2), encoding)
    with pytest.raises(ConfigurationError, match="one JSON array"):
        echo_run(source, target)


def test_no_run_corrupts_a_file(files):
    source, target = files
    source.write_text(request("a"))
    target.hardlink_to(source)
    with pytest.raises(ConfigurationError, match="is the input file"):
        echo_run(source, target)
    target.unlink()
    for other in ("My notes", request("z"), '{\n"a": 1}'):
        target.write_text(other)
        with pytest.raises(ConfigurationError, match="not a batch result"):
            echo_run(source, target)
        assert target.read_text() == other
    target.unlink()
    echo_run(source, target)
    kept = target.read_text()
    with pytest.raises(ConfigurationError, match="another request or model"):
        echo_run(source, target, model="other")
    source.write_text(request("a", "changed"))
    with pytest.raises(ConfigurationError, match="another request or model"):
        echo_run(source, target)
    source.write_text(request("b"))
    assert echo_run(source, target) == ["b"]
    assert target.read_text().startswith(kept)


def test_a_slow_request_holds_up_no_other_and_a_dead_engine_ends_the_run(files):
    source, _ = files
    source.write_text("\n".join(request(number, number) for number in range(20)))
    running, sizes, recorded = set(), [], []

    async def ask(url, body):
        running.add(body["prompt"])
        sizes.append(len(running))
        await asyncio.sleep(0)
        while body["prompt"] == 0 and len(recorded) < 19:
            await asyncio.sleep(0)
        running.remove(body["prompt"])
        return (503, {"error": {"message": "Dead."}}) if body["prompt"] == 0 else (200, {})

    with pytest.raises(EngineDeadError, match="resume"):
        asyncio.run(answer_all(read_entries(str(source)), ask, lambda entry, *_: recorded.append(entry.custom_id), 4))
    assert recorded == list(range(1, 20))
    assert sizes == [1, 2, 3] + [4] * 17


def test_responses_and_messages_lines_answer_as_chat_does_and_resume(tiny_llama, files, capsys):
    source, target = files
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5, "temperature": 0}
    lines = [
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 5, "temperature": 0}),
        ("/v1/messages", chat),
        ("/v1/chat/completions", chat),
        ("/v1/messages", {**chat, "temperature": -1}),
        ("/v1/responses", {"input": "Hello", "stream": True}),
    ]
    source.write_text("\n".join(json.dumps({"custom_id": n, "url": u, "body": b}) for n, (u, b) in enumerate(lines)))
    command = ["run-batch", tiny_llama, "-i", str(source), "-o", str(target), "--num-threads=1"]
    assert main(command) == 0
    first = [json.loads(line) for line in target.read_bytes().splitlines()]
    response, message, completion = (line["response"]["body"] for line in first[:3])
    text = completion["choices"][0]["message"]["content"]
    assert text and response["output"][0]["content"][0]["text"] == Message(**message).content[0].text == text
    assert first[3]["error"]["type"] == "invalid_request_error" and first[4]["error"]["param"] == "stream"

    source.write_text(source.read_text().splitlines()[0])
    assert main(command) == 0
    assert json.loads(target.read_bytes().splitlines()[-1]) == first[0]
    assert main([*command, "--chat-template", "{{ messages[0].content }}"]) == 1
    assert "the template changed" in capsys.readouterr().err
