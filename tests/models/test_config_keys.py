"""Changes each key that Transformers reads from a family's config. Octavo must give its results, or refuse by name."""

import copy
import dataclasses
import inspect
import json
import re
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.initialization import no_init_weights

from octavo import LLM
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError, ConfigurationError
from octavo.executor.loading.plan import plan_model
from octavo.models.pooling.description import ENCODER_FAMILIES
from octavo.models.registry import FAMILIES
from octavo.multimodal.processors.loading import PROCESSORS
from octavo.ops.hardware import read_environment
from tests.support.image_prompts import greedy, image_prompt, noise
from tests.support.logits import octavo_logprobs, random_token_ids
from tests.support.pooling_models import save_pooling_model, write_modules
from tests.support.tiny_models import (
    FAMILY_SETTINGS,
    GEMMA4_EXPERTS,
    SIZES,
    WHOLE_MODELS,
    randomize,
    save_tiny_model,
    save_whole_model,
    tiny_tokenizer,
)
from tests.support.vision_models import KINDS, save_tiny_vision_model

TOKEN_IDS = random_token_ids(24)
WINDOW = {"sliding_window": 7}
QWEN_WINDOW = {"use_sliding_window": True, "max_window_layers": 1, **WINDOW}
GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 9, **WINDOW}
GEMMA3 = {"sliding_window_pattern": 2, **GEMMA}
DECODERS = {
    "llama": {},
    "mistral": WINDOW,
    "mixtral": {"num_local_experts": 4, **WINDOW},
    "qwen2": QWEN_WINDOW,
    "qwen3": {"head_dim": 12, **QWEN_WINDOW},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, **QWEN_WINDOW},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA3,
    "phi3": WINDOW,
    "gpt2": {},
    **{name: settings | (WINDOW if "sliding_window" in settings else {}) for name, settings in FAMILY_SETTINGS.items()},
}
DECODERS["qwen2_moe"] |= QWEN_WINDOW
DECODERS["smollm3"] |= {"use_sliding_window": True, **WINDOW}
DECODERS["gemma4_text"] |= {key: GEMMA4_EXPERTS[key] for key in GEMMA4_EXPERTS if "moe" in key or "experts" in key}
TOWERS = (*KINDS, "smolvlm")

TRAINED = {"original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, **TRAINED}
LINEAR = {"rope_type": "linear", "factor": 3.0}
ROPES = [
    LINEAR,
    YARN,
    {**YARN, "short_factor": [1.0] * 6, "long_factor": [3.0] * 6},
    {"rope_theta": 30.0},
    {"partial_rotary_factor": 0.5},
    {"mrope_section": [1, 2, 3]},
    {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2.0},
]
SPLIT_ROPE = {"full_attention": ROPES[-1] | ROPES[3], "sliding_attention": LINEAR | ROPES[3]}
ACTIVATIONS = ["relu", "tanh"]
# For the keys whose present value does not tell what else they may hold.
VALUES = {
    "is_causal": [False, True],
    "use_bidirectional_attention": [True, "all", "vision"],
    "layer_types": [["full_attention", "sliding_attention"], ["sliding_attention", "full_attention"], None],
    "sliding_window": [5, None],
    "sliding_window_pattern": [1],
    "attention_chunk_size": [5],
    "partial_rotary_factor": [0.5],
    "rope_theta": [30.0],
    "rope_local_base_freq": [30.0],
    "rope_scaling": [LINEAR, {**LINEAR, "rope_theta": 30.0}],
    "rope_parameters": [*ROPES, {"full_attention": YARN, "sliding_attention": LINEAR}, SPLIT_ROPE, None],
    "original_max_position_embeddings": [8],
    "per_layer_config": [{"1": {"sliding_window": 3}}, {"1": {"rms_norm_eps": 0.5, "layer_norm_eps": 0.5}}],
    "mlp_only_layers": [[0]],
    "no_rope_layers": [[0, 1]],
    "full_attn_idxs": [[0]],
    "position_embedding_type": ["nope"],
    "fullatt_block_indexes": [[0]],
    "window_size": [56],
    **dict.fromkeys(["hidden_act", "hidden_activation", "activation_function"], ACTIVATIONS),
    **{key: [0.5] for key in ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps")},
    **{key: [2.0, None] for key in ("attn_logit_softcapping", "final_logit_softcapping")},
}
# They say which class to make and in which type, or how Transformers returns its results.
NOT_MATHS = re.compile(r"_.*|.*_config|model_type|architectures|dtype|transformers_version|return_dict|output_.*")
# They act only in training, or on when generation ends.
NOT_INFERENCE = re.compile(r".*(dropout|pdrop|initializer_range|aux_loss).*|use_cache|[be]os_token_id")
READ = re.compile(r'(?:getattr|hasattr)\(\s*[\w.]*(?:config|self),\s*"(\w+)"|kwargs\.(?:pop|get)\("(\w+)"')


@cache
def keys_read_in(*paths):
    return {"".join(match) for path in paths for match in READ.findall(Path(path).read_text())}


@cache
def source_files(kind):
    folder = Path(inspect.getfile(kind)).parent
    shared = [folder.parents[1] / name for name in ("masking_utils.py", "modeling_rope_utils.py")]
    return (*folder.glob("modeling_*.py"), *folder.glob("configuration_*.py"), *shared)


@cache
def words_in(kind):
    """Transformers can read a key only if its name is in the family's source, or in what all families share."""
    paths = [*source_files(kind), *map(Path, map(inspect.getfile, (transformers.PreTrainedConfig, transformers.Cache)))]
    return {word for path in paths for word in re.findall(r"\w+", path.read_text())}


def keys_of(config):
    keys = {field.name for field in dataclasses.fields(config)} | set(config.attribute_map)
    keys |= keys_read_in(*source_files(type(config)))
    # A checkpoint may carry the keys of another family.
    foreign = VALUES if hasattr(config, "vocab_size") else ("is_causal", "rope_theta", "rope_scaling")
    own = {key for key in keys if not NOT_MATHS.fullmatch(key) and not callable(getattr(type(config), key, 0))}
    return sorted(key for key in own.union(foreign) if not NOT_INFERENCE.fullmatch(key))


def other_values(key, value):
    if key == "layer_types" and len(value or ()) > 2:
        return [value[::-1], ["full_attention"] * len(value), None]
    if key in VALUES:
        return VALUES[key]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value // 2 if value > 1 else value + 1]
    return [value * 2 + 0.25] if isinstance(value, float) else [3] if value is None else []


def changed_configs(folder, left_out=()):
    """Each key with other values, and left out."""
    stored, config = json.loads(Path(folder, "config.json").read_text()), AutoConfig.from_pretrained(folder)
    for part in (None, *(name for name in config.sub_configs if name not in left_out)):
        own = getattr(config, part) if part else config
        for key in keys_of(own):
            for value in [*other_values(key, vars(own).get(own.attribute_map.get(key, key))), ...]:
                changed = copy.deepcopy(stored)
                section = changed[part] if part else changed
                if value is ...:
                    section.pop(key, None)
                elif key == "rope_parameters" and value in ROPES:
                    section[key] = {**section.get(key, {}), **value}
                else:
                    section[key] = value
                if changed != stored:
                    yield key, f"{part or 'config'}.{key} = {value}", changed


def rebuilt(model, folder):
    """Transformers' module for the folder's config, with the same weights. None if they do not fit it."""
    config = AutoConfig.from_pretrained(folder)
    if max(getattr(part, "num_hidden_layers", 0) for part in (config, config.get_text_config())) > 4:
        return None
    if getattr(model.config, "tie_word_embeddings", False) > getattr(config, "tie_word_embeddings", False):
        return None
    kind = getattr(transformers, type(model).__name__.replace("MistralFor", f"{config.model_type.title()}For"))
    with torch.device("meta"), no_init_weights():
        other = kind._from_config(config, attn_implementation="eager", experts_implementation="eager")
    weights = model.state_dict()
    if {name: value.shape for name, value in other.state_dict().items()} != {n: v.shape for n, v in weights.items()}:
        return None
    other.load_state_dict(weights, assign=True)
    for name, module in list(other.named_modules()):
        for key, buffer in module.named_buffers(recurse=False):
            if "rotary" not in name and buffer.is_meta:
                setattr(module, key, getattr(model.get_submodule(name), key))
        if any(buffer.is_meta for buffer in module.buffers(recurse=False)):
            other.set_submodule(name, type(module)(module.config))
    return other.eval()


def outline(value):
    """Equal for two plans that build the same model."""
    if isinstance(value, transformers.PreTrainedConfig):
        return value.to_dict()
    if dataclasses.is_dataclass(value):
        return [outline(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, tuple):
        return [outline(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


def sweep(folder, model, theirs, ours, left_out=()):
    """`theirs` takes a module, and `ours` takes nothing. Returns the keys that move Transformers' results."""
    faults, moving, usual, results = [], set(), theirs(model), []
    parts = filter(None, [model.config, *(getattr(model.config, name) for name in model.config.sub_configs)])
    words = set().union(*(words_in(type(part)) for part in parts))
    for key, change, config in changed_configs(folder, left_out):
        Path(folder, "config.json").write_text(json.dumps(config))
        try:
            expected = usual
            if key in words:
                other = rebuilt(model, folder)
                expected = None if other is None else theirs(other)
        except Exception:
            expected = None
        if expected is None:
            continue
        if not torch.allclose(expected, usual, atol=1e-3):
            moving.add(key)
        try:
            spec = outline(plan_model(EngineArgs(str(folder))).spec)
            actual = next((result for known, result in results if known == spec), None)
            if actual is None:
                results.append((spec, actual := ours()))
        except (CheckpointError, ConfigurationError) as refusal:
            names = [key, *config.get(key, ())] if isinstance(config.get(key), dict) else [key, "rope_type"]
            if not any(name in str(refusal) for name in names):
                faults.append(f"{change}: {refusal}")
            continue
        if (error := (actual - expected).abs().max()) > 1e-3:
            faults.append(f"{change}: off by {error:.3f}")
    assert not faults, "\n".join(faults)
    return moving


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    """This work would be done again for every config."""
    monkeypatch.setattr("octavo.executor.loading.plan.read_environment", cache(read_environment))
    monkeypatch.setattr(transformers.GenerationConfig, "from_model_config", lambda _: transformers.GenerationConfig())
    with torch.no_grad():
        yield


def load(kind, folder):
    return kind.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")


def sweep_decoder(folder, kind=AutoModelForCausalLM, left_out=()):
    return sweep(
        folder,
        load(kind, folder),
        lambda model: model(torch.tensor([TOKEN_IDS]), use_cache=False).logits[0].log_softmax(1),
        lambda: octavo_logprobs(folder, TOKEN_IDS, decoded=1, num_threads=1),
        left_out=("vision_config", "audio_config", *left_out),
    )


def test_every_family_is_swept():
    # These are swept with their towers, in vision/test_combinations.py.
    qwen3_vl = {f"qwen3_vl{experts}{part}" for experts in ("", "_moe") for part in ("", "_text")}
    assert {*DECODERS, *TOWERS, *WHOLE_MODELS, "gemma3", *qwen3_vl} == set(FAMILIES)


@pytest.mark.parametrize("model_type", DECODERS)
@pytest.mark.slow
def test_a_decoder(tmp_path, model_type):
    assert "is_causal" in sweep_decoder(save_tiny_model(tmp_path, model_type, **DECODERS[model_type]))


@pytest.mark.slow
def test_the_text_part_of_gemma3(tmp_path):
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config={**SIZES, **GEMMA3}, vision_config={**tower, "image_size": 32}, mm_tokens_per_image=4
    )
    randomize(AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    assert "sliding_window" in sweep_decoder(tmp_path, AutoModelForImageTextToText)


# The other two are read by the code of the first two.
@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma4_unified", "mistral3"])
@pytest.mark.slow
def test_the_keys_around_a_decoder_that_is_swept_by_itself(tmp_path, model_type):
    save_whole_model(tmp_path, model_type)
    sweep_decoder(tmp_path, AutoModelForImageTextToText, ["text_config"])


@pytest.mark.parametrize("kind", TOWERS)
@pytest.mark.slow
def test_a_vision_model(tmp_path, kind):
    folder, image = save_tiny_vision_model(tmp_path, kind), noise(112, 56)
    settings = {} if kind.startswith("qwen") else {"do_image_splitting": False}

    def run():
        with LLM(folder, num_threads=1, mm_processor_kwargs=settings) as llm:
            params = greedy(max_tokens=1, prompt_logprobs=0)
            return llm.generate(image_prompt(kind, [image], "A", "?"), params, use_tqdm=False)[0]

    token_ids = torch.tensor([run().prompt_token_ids])
    model = load(AutoModelForImageTextToText, folder)
    if settings:
        inputs = transformers.Idefics3ImageProcessorPil.from_pretrained(folder, **settings)(
            [[image]], return_tensors="pt"
        )
    else:
        inputs = dict(transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)([image], return_tensors="pt"))
        inputs["mm_token_type_ids"] = (token_ids == model.config.image_token_id).int()

    def theirs(model):
        logits = model(input_ids=token_ids, use_cache=False, **inputs).logits[0, :-1]
        return logits.log_softmax(1).gather(1, token_ids[0, 1:, None])[:, 0]

    def ours():
        pairs = zip(run().prompt_logprobs[1:], token_ids[0, 1:].tolist(), strict=True)
        return torch.tensor([entries[token_id].logprob for entries, token_id in pairs])

    # These two have the decoders of the other two.
    left_out = ["text_config"] if kind in ("qwen2_5_vl", "smolvlm") else []
    assert "hidden_act" in sweep(folder, model, theirs, ours, left_out)


@pytest.mark.parametrize("model_type", ENCODER_FAMILIES)
@pytest.mark.slow
def test_an_encoder(tmp_path, model_type):
    save_pooling_model(tmp_path, model_type)
    write_modules(tmp_path, ("Pooling", {"pooling_mode": "mean"}))

    def ours():
        with LLM(str(tmp_path), num_threads=1) as llm:
            return torch.tensor(llm.embed([TOKEN_IDS], use_tqdm=False)[0].outputs.embedding)

    def theirs(model):
        return model(torch.tensor([TOKEN_IDS])).last_hidden_state[0].mean(0)

    assert {"layer_norm_eps", "norm_eps"} & sweep(tmp_path, load(AutoModel, tmp_path), theirs, ours)


@pytest.mark.parametrize(("kind", "name"), [("qwen2_vl", "Qwen2VL"), ("idefics3", "Idefics3"), ("smolvlm", "SmolVLM")])
def test_an_image_processor(tiny_vision_model, kind, name):
    folder, image = Path(tiny_vision_model(kind)), noise(150, 70)
    config, stored = (json.loads((folder / file).read_text()) for file in ("config.json", "preprocessor_config.json"))
    theirs, compared = getattr(transformers, f"{name}ImageProcessorPil"), set()
    for key, value in (stored | theirs.from_dict(copy.deepcopy(stored)).to_dict()).items():
        if isinstance(value, dict):
            others = [{edge: size * 2 // 3 for edge, size in value.items()}]
        else:
            others = [[0.2, 0.3, 0.9]] if isinstance(value, list | tuple) else other_values(key, value)
        # Without resizing, the patches are not whole. The reader of images refuses that.
        for changed in ({**stored, key: other} for other in others if key != "do_resize"):
            try:
                processor = PROCESSORS[kind](config, copy.deepcopy(changed))
            except ValueError as refusal:
                assert key in str(refusal)
                continue
            expected = theirs.from_dict(changed)([image], return_tensors="pt")["pixel_values"]
            actual = torch.from_numpy(processor.cut(image, processor.settings).values)
            # The two lay the same values out in different orders.
            torch.testing.assert_close(actual.flatten().sort()[0], expected.float().flatten().sort()[0], msg=key)
            compared.add(key)
    assert {"image_mean", "resample", "size"} <= compared
