"""The ways in which a client behaves. Each scenario raises if the server responds wrongly."""

from __future__ import annotations

import asyncio
import json
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field

from benchmarks.soak.answers import digests, read_answer
from benchmarks.soak.faults import Fault
from benchmarks.soak.questions import Question
from benchmarks.soak.wire import Connection, Reply, http_request

STAGES = ("in the headers", "in the body", "at once", "while waiting", "in the stream")


@dataclass
class Client:
    url: str
    # Kept alive from one scenario to the next.
    connection: Connection
    counts: Counter[str]

    async def send_with_retries(self, connection: Connection, request: bytes, pauses: tuple[float, ...] = ()) -> Reply:
        """Asks again for as long as the queue is full."""
        while _is_queue_full(reply := await connection.exchange(request, pauses)):
            self.counts["queue full"] += 1
            await asyncio.sleep(int(reply.headers["retry-after"]))
        return reply


@dataclass
class GoodRequest:
    question: Question
    stream: bool
    chunked: bool
    # A slow reader's pauses between its reads.
    pauses: tuple[float, ...]
    # The digests of the answer that it gets alone.
    expected: dict[str, bytes] = field(default_factory=dict, repr=False)

    async def run(self, client: Client) -> None:
        question = self.question.streamed() if self.stream else self.question
        request = http_request(question.path, question.body, chunked=self.chunked)
        with closing(Connection(client.url, is_slow=True)) as slow:
            reply = await client.send_with_retries(slow if self.pauses else client.connection, request, self.pauses)
        answer = read_answer(question, reply)
        found = digests(answer)
        if wrong := sorted(name for name in found | self.expected if found.get(name) != self.expected.get(name)):
            raise ValueError(f"The answer differs from the one that it gets alone, in: {', '.join(wrong)}")
        client.counts["answered"] += 1
        client.counts["streamed"] += self.stream
        client.counts["read slowly"] += bool(self.pauses)


@dataclass
class BadRequest:
    fault: Fault

    def __repr__(self) -> str:
        return f"{self.fault.name}: {self.fault.request[:400]!r}"

    async def run(self, client: Client) -> None:
        reply = await client.send_with_retries(client.connection, self.fault.request)
        is_json = "json" in reply.headers.get("content-type", "")
        message = json.loads(reply.body)["error"]["message"] if is_json else reply.body
        if reply.status != self.fault.status or not message:
            raise ValueError(f"The reply should be a {self.fault.status} with a message, but is {reply}")
        client.counts["refused"] += 1


@dataclass
class Disconnect:
    question: Question
    stage: str
    # How far into the stage, from 0 to 1.
    progress: float
    resets: bool

    async def run(self, client: Client) -> None:
        request = http_request(self.question.path, self.question.body)
        head = request.index(b"\r\n\r\n") + 4
        cuts = {"in the headers": head * self.progress, "in the body": head + (len(request) - head) * self.progress}
        connection, reply = Connection(client.url), Reply()
        try:
            await connection.send(request[: int(cuts.get(self.stage, len(request)))])
            if self.stage == "in the stream":
                while reply.body.count(b"data: ") <= 20 * self.progress and not reply.is_complete:
                    await connection.read_more(reply)
                if reply.status != 200 and not _is_queue_full(reply):
                    raise ValueError(f"The reply is {reply}")
            elif self.stage != "at once":
                # Under load a request is queued for a second or two, and then runs.
                await asyncio.sleep(self.progress * (3 if self.stage == "while waiting" else 0.1))
        finally:
            connection.close(resets=self.resets)
        client.counts["left"] += 1
        client.counts[f"left {self.stage}"] += 1
        client.counts["reset"] += self.resets


def _is_queue_full(reply: Reply) -> bool:
    return reply.status == 503 and "retry-after" in reply.headers


Scenario = GoodRequest | BadRequest | Disconnect
