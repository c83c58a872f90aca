"""Pictures, and a vision model's request builder without its weights."""

import base64
import io

import numpy as np
from PIL import Image

from octavo import EngineArgs
from octavo.checkpoints.discovery import find_model
from octavo.config.cache_layout import CacheLayout
from octavo.config.settings import EngineConfig
from octavo.engine.input_processor import InputProcessor
from octavo.multimodal.startup import start_images
from octavo.text.templates.chat_template import ChatTemplate
from octavo.text.tokenizer import Tokenizer


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(image):
    content = image if isinstance(image, bytes) else encoded(image)
    return "data:image/png;base64," + base64.b64encode(content).decode()


def question(*urls, text="What is this?"):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def image_builder(model, context=4096, **settings):
    arguments = EngineArgs(model, **settings)
    source = find_model(arguments).source
    tokenizer = Tokenizer.load(source.tokenizer)
    size = tokenizer.backend.get_vocab_size()
    config = EngineConfig(arguments, source, size, context, CacheLayout(16, 512), 512, 8, 512, frozenset(), {})
    images = start_images(arguments, source, tokenizer, has_tower="vision_config" in source.config)
    return InputProcessor(config, tokenizer, ChatTemplate.load(tokenizer), images)
