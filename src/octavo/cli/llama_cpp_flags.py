"""What to write in the place of the flags that people know from llama.cpp."""

from __future__ import annotations

_SAMPLING = "Set it in each request, or for all with --override-generation-config.{} VALUE."
_ALWAYS = "Octavo always does this, so drop it."
_ADVICE = {
    "-m --model-path": "Give the file as MODEL, with no flag.",
    "-hf -hfr --hf-repo -hff --hf-file": "Give MODEL as OWNER/REPOSITORY:Q4_K_M, with no flag.",
    "-c --ctx-size --n-ctx": "Use --max-model-len.",
    "-t --threads -tb --threads-batch": "Use --num-threads.",
    "-np --parallel": "Use --max-num-seqs. The sequences share one cache, and each may use the whole context.",
    "-b --batch-size -ub": "Use --max-num-batched-tokens.",
    "-ngl --gpu-layers --n-gpu-layers": "Use --device cuda or --device cpu. A model runs wholly on one of them.",
    "-mg --main-gpu -dev": "Use --device cuda:N.",
    "-ts --tensor-split -sm --split-mode": "Use --tensor-parallel-size or --pipeline-parallel-size.",
    "-a --alias": "Use --served-model-name.",
    "-ctk --cache-type-k -ctv --cache-type-v": "Use --kv-cache-dtype.",
    "-md --model-draft -hfd": "Use --speculative-config.model NAME.",
    "--lora --lora-scaled": "Use --enable-lora with --lora-modules NAME=PATH.",
    "--chat-template-file": "Use --chat-template.",
    "--chat-template-kwargs": "Use --default-chat-template-kwargs.",
    "--reasoning-format": "Use --reasoning-parser, or drop it: the chat template shows the format.",
    "--embedding --embeddings --reranking --rerank": "Use --runner pooling, or drop it: the model's files tell.",
    "--pooling": "Use --pooler-config.pooling_type MEAN, CLS or LAST.",
    "-mm --mmproj": "Put the mmproj file beside the model, where Octavo finds it.",
    "--no-mmproj": "Use --language-model-only.",
    "--slot-save-path": "Use --prefix-cache-dir.",
    "--models-max": "Use --memory-limit.",
    "--models-preset": "Use --config, with a list under `models`.",
    "--sleep-idle-seconds": "Use --idle-timeout.",
    "--offline": "Use --local-files-only.",
    "--temp": _SAMPLING.format("temperature"),
    "--top-k": _SAMPLING.format("top_k"),
    "--top-p": _SAMPLING.format("top_p"),
    "--min-p": _SAMPLING.format("min_p"),
    "--repeat-penalty": _SAMPLING.format("repetition_penalty"),
    "-n --predict --n-predict": _SAMPLING.format("max_new_tokens"),
    "--jinja -fa --flash-attn -cb --cont-batching -kvu --kv-unified --metrics --no-mmap": _ALWAYS,
}
_BY_FLAG = {flag: advice for flags, advice in _ADVICE.items() for flag in flags.split()}


def explain_llama_cpp_flag(flag: str) -> str | None:
    return f"{flag} is a flag of llama.cpp. {_BY_FLAG[flag]}" if flag in _BY_FLAG else None
