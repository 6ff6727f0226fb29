"""Tiny vision-language models with their own processors, and transformers' own pass over one prompt."""

import copy
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image

from tests.tiny import FAMILIES, tiny_tokenizer

_TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.15}
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'PLACE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|end|>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_SQUARE = {"height": 16, "width": 16}


class Family(NamedTuple):
    model: torch.nn.Module
    processor: transformers.ProcessorMixin
    tower: str  # The names of its lists of blocks.
    text: str


def _tokenizer(**special):
    tokenizer = tiny_tokenizer()
    return type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer,
        eos_token=tokenizer.eos_token,
        pad_token=tokenizer.pad_token,
        extra_special_tokens=special,
    )


def _model(kind, text, processor, **settings):
    tokens = {"vocab_size": len(processor.tokenizer), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    text = copy.deepcopy(text | tokens | {"initializer_range": 0.15})
    config = transformers.AutoConfig.for_model(kind, text_config=text, **copy.deepcopy(settings))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config).eval()
        # A projector may start at zero, and then no picture would matter.
        for weight in (weight for weight in model.parameters() if weight.ndim > 1):
            weight.data.normal_(std=0.15)
    return model


def idefics3():
    """SmolVLM's architecture. A large picture is split into tiles, so pictures differ in their tokens."""
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    tokenizer = _tokenizer()
    tokenizer.add_tokens(["<global-img>", *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))])
    processor = transformers.Idefics3Processor(images, tokenizer, 4, _TEMPLATE.replace("PLACE", "<image>"))
    settings = {"vision_config": _TOWER, "image_token_id": processor.image_token_id, "pad_token_id": 0}
    model = _model("idefics3", FAMILIES["smolvlm"][1], processor, **settings)
    return Family(model, processor, "model.vision_model.encoder.layers", "model.text_model.layers")


def llava(text=FAMILIES["smolvlm"][1]):
    """Its text model reads the tower's last layer but one, without the class token."""
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=_SQUARE)
    template = _TEMPLATE.replace("PLACE", "<image>\n")
    tokenizer = _tokenizer(image_token="<image>")
    processor = transformers.LlavaProcessor(images, tokenizer, 4, "default", template, num_additional_image_tokens=1)
    model = _model("llava", text, processor, vision_config=_TOWER, image_token_index=processor.image_token_id)
    return Family(model, processor, "model.vision_tower.encoder.layers", "model.language_model.layers")


def gemma3():
    """A picture's tokens see each other in both directions, and its window is shorter than a prompt."""
    tokenizer = _tokenizer(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    template = _TEMPLATE.replace("PLACE", "<start_of_image>")
    processor = transformers.Gemma3Processor(transformers.Gemma3ImageProcessorPil(size=_SQUARE), tokenizer, template, 4)
    tokens = {f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")}
    text = FAMILIES["gemma3"][1] | {"sliding_window": 8}
    model = _model("gemma3", text, processor, vision_config=_TOWER, mm_tokens_per_image=4, **tokens)
    return Family(model, processor, "model.vision_tower.encoder.layers", "model.language_model.layers")


class _QwenWithoutVideos(transformers.Qwen2_5_VLProcessor):
    """Its processor of videos needs torchvision."""

    def __init__(self, image_processor=None, tokenizer=None, chat_template=None):
        self.image_token, self.video_token = tokenizer.image_token, tokenizer.video_token
        self.image_token_id, self.video_token_id = tokenizer.image_token_id, tokenizer.video_token_id
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


def qwen2_5_vl():
    """A picture keeps its shape, and its tokens are numbered by row and column."""
    names = {"image": "<|image_pad|>", "video": "<|video_pad|>", "vision_start": "<|start|>", "vision_end": "<|stop|>"}
    tokenizer = _tokenizer(**{f"{name}_token": token for name, token in names.items()})
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=1024)
    processor = _QwenWithoutVideos(images, tokenizer, _TEMPLATE.replace("PLACE", "<|start|><|image_pad|><|stop|>"))
    tower = _TOWER | {
        "depth": 3,
        "num_heads": 2,
        "out_hidden_size": 32,
        "window_size": 16,
        "fullatt_block_indexes": [1],
    }
    tokens = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    model = _model("qwen2_5_vl", FAMILIES["qwen2_5_vl"][1], processor, vision_config=tower, **tokens)
    return Family(model, processor, "model.visual.blocks", "model.language_model.layers")


PICTURE_MODELS = {
    "idefics3": idefics3,
    "llava": llava,
    "gemma3": gemma3,
    "qwen2_5_vl": qwen2_5_vl,
    # Its convolutions keep a state that is no key or value, so each prompt takes a whole pass.
    "llava_on_lfm2": partial(llava, FAMILIES["lfm2"][1] | {"model_type": "lfm2"}),
}


def picture(seed, height=16, width=16):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def own_inputs(family, images, text):
    images = images if isinstance(images, list) else [images]
    content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(family.processor.apply_chat_template([{"role": "user", "content": content}], **options))


def with_tokens(inputs, tokens):
    """The `inputs` of a prompt that goes on with these further tokens of text."""
    tokens = torch.tensor([tokens], dtype=torch.long)
    added = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    added |= {name: torch.zeros_like(tokens) for name in inputs if name.endswith("token_type_ids")}
    return inputs | {name: torch.cat([inputs[name], more], dim=1) for name, more in added.items()}


@torch.no_grad()
def own_pass(family, inputs, edits=()):
    """Each site's states (steps, d) and the logits (tokens, vocabulary), by plain hooks.

    An edit is a site, a slice of its steps, and a function of their states.
    """
    at_picture = (inputs["input_ids"][0] == family.model.config.image_token_id).nonzero()[:, 0]
    found = {}

    def seen(site, states):
        flat = states.reshape(-1, states.shape[-1]).clone()
        for where, steps, change in edits:
            if where in (site, f"image.{site}"):
                chosen = (torch.arange(len(flat)) if where == site else at_picture)[steps]
                flat[chosen] = change(flat[chosen])
        found[site] = flat
        if isinstance(site, int):
            found[f"image.{site}"] = flat[at_picture]
        return flat.reshape(states.shape)

    with ExitStack() as hooks:
        for blocks, name in ((family.tower, "vision.{}".format), (family.text, int)):
            blocks = family.model.get_submodule(blocks)
            before = partial(lambda site, _, args: (seen(site, args[0]), *args[1:]), name(0))
            hooks.enter_context(blocks[0].register_forward_pre_hook(before))
            for layer, block in enumerate(blocks, start=1):
                after = partial(lambda site, _, __, output: seen(site, output), name(layer))
                hooks.enter_context(block.register_forward_hook(after, prepend=True))
        return found, family.model(**inputs, use_cache=False).logits[0]
