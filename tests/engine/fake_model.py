"""The real runtime over the fake executor, with a tokenizer that has one token for each ASCII character."""

from pathlib import Path

import tokenizers

from octavo.config.arguments import EngineArgs
from octavo.config.cache_layout import CacheLayout
from octavo.config.settings import EngineConfig, ModelSource
from octavo.engine.input_processor import InputProcessor
from octavo.engine.sync_engine import SyncEngine
from octavo.text.templates.chat_template import ChatTemplate
from octavo.text.tokenizer import Tokenizer
from tests.scheduler.fake_executor import FakeExecutor, HashModel, ScriptedModel

END = ord("$")
VOCABULARY_SIZE = 128
CONTEXT = 256
TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}{{ cue if add_generation_prompt }}"


class WatchedExecutor(FakeExecutor):
    is_on_gpu = is_pinging = False
    progress = 0
    release_count = 0

    def submit(self, step):
        self.progress += 1
        return super().submit(step)

    def ping(self):
        pass

    def release_scratch(self):
        self.release_count += 1


def ids(text):
    return list(text.encode())


def fake_parts(script=None, **arguments):
    """A request builder, an engine and its executor. Without a script, the model says random letters."""
    builder, engine, (executor,) = fake_replicas(1, script, **arguments)
    return builder, engine, executor


def fake_replicas(count, script=None, runs_ahead=True, **arguments):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({chr(n): n for n in range(VOCABULARY_SIZE)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = Tokenizer(backend, {"chat_template": TEMPLATE})
    config = EngineConfig(
        arguments=EngineArgs("fake", **arguments),
        source=ModelSource("fake", Path(), Path(), {}, {}),
        vocabulary_size=VOCABULARY_SIZE,
        max_model_len=CONTEXT,
        cache_layout=CacheLayout(16, 64),
        block_count=64,
        max_num_seqs=8,
        max_num_batched_tokens=64,
        end_token_ids=frozenset([END]),
        default_sampling={"temperature": 0.0, "top_k": 7},
    )
    model = HashModel(ids("abcdefghijklmnopqrstuvwxyz")) if script is None else ScriptedModel(ids(script))
    executors = [WatchedExecutor(model, config.block_count, config.cache_layout, 2, runs_ahead) for _ in range(count)]
    builder = InputProcessor(config, tokenizer, ChatTemplate.load(tokenizer))
    return builder, SyncEngine(config, executors, tokenizer), executors
