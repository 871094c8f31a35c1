"""A tiny random model of each family, with the family's real processor and chat template."""

from pathlib import Path

import tokenizers
import torch
import transformers as hf
import trl

_TEMPLATES = Path(trl.__file__).parent / "chat_templates"
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = _SIZES | {"num_key_value_heads": 2, "initializer_range": 0.3}
_BOTH_LAYERS = {"head_dim": 16, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]


def _tokenizer(specials, adds_bos=False, **named):
    """Newlines merge, as in Gemma's."""
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False)
    words = "the mill wheel turns grain into flour while river water runs under old stone user assistant model"
    model.train_from_iterator([words, "\n\n", "\n\n\n", "\n\n\n\n"] * 3, trainer)
    model.add_special_tokens(["<pad>", "<bos>", *specials])
    if adds_bos:
        bos = [("<bos>", model.token_to_id("<bos>"))]
        model.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=bos)
    usual = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": named.pop("eos_token")}
    return hf.PreTrainedTokenizerFast(tokenizer_object=model, extra_special_tokens=named, **usual)


def _template(name):
    return (_TEMPLATES / f"{name}.jinja").read_text()


def _text(tokenizer, **others):
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    return _TEXT | ids | {"vocab_size": len(tokenizer)} | others


def _smolvlm(is_second=False):
    places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    specials = ["<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>", *places]
    tokenizer = _tokenizer(specials, eos_token="<end_of_utterance>")
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    options = {"image_seq_len": 4, "chat_template": _template("smolvlm")}
    if is_second:
        processor = hf.SmolVLMProcessor(
            hf.SmolVLMImageProcessor(**sizes), tokenizer, hf.SmolVLMVideoProcessor(), **options
        )
    else:
        processor = hf.Idefics3Processor(hf.Idefics3ImageProcessor(**sizes), tokenizer, **options)
    vision, text = _SIZES | {"image_size": 32, "patch_size": 8}, _text(tokenizer, model_type="llama")
    ids = {"image_token_id": processor.image_token_id, "pad_token_id": tokenizer.pad_token_id}
    kind = hf.SmolVLMConfig if is_second else hf.Idefics3Config
    return processor, kind(vision_config=vision, text_config=text, scale_factor=2, **ids)


def _qwen(processor_class, video_class, config_class, template, vision, rope):
    tokenizer = _tokenizer(_QWEN, eos_token="<|im_end|>")
    images = hf.Qwen2VLImageProcessor(patch_size=8, size={"shortest_edge": 32 * 32, "longest_edge": 80 * 80})
    processor = processor_class(images, tokenizer, video_class(), chat_template=_template(template))
    vision |= {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 32}
    rope |= {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(_QWEN[2:]), strict=True))
    text = _text(tokenizer, head_dim=16, rope_parameters=rope)
    return processor, config_class(vision_config=vision | {"patch_size": 8}, text_config=text, **ids)


def _qwen2_5_vl():
    vision = {"window_size": 32, "fullatt_block_indexes": [1]}
    return _qwen(hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor, hf.Qwen2_5_VLConfig, "qwen2_5_vl", vision, {})


def _qwen3_vl():
    vision, rope = {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}, {"mrope_interleaved": True}
    return _qwen(hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor, hf.Qwen3VLConfig, "qwen3_vl", vision, rope)


def _gemma3():
    own = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _tokenizer(["<start_of_turn>", "<end_of_turn>", *own.values()], True, eos_token="<end_of_turn>", **own)
    images = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    processor = hf.Gemma3Processor(images, tokenizer, chat_template=_template("gemma3"), image_seq_length=16)
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in own.items()}
    vision, text = _SIZES | {"image_size": 32, "patch_size": 8}, _text(tokenizer, **_BOTH_LAYERS)
    return processor, hf.Gemma3Config(vision_config=vision, text_config=text, mm_tokens_per_image=16, **ids)


def _gemma4(attention="vision"):
    own = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    audio = {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    specials = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|video|>", *own.values(), *audio.values()]
    tokenizer = _tokenizer(specials, eos_token="<turn|>", **own, **audio)
    images = hf.Gemma4ImageProcessor(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
    parts = hf.Gemma4AudioFeatureExtractor(), images, tokenizer, hf.Gemma4VideoProcessor()
    processor = hf.Gemma4Processor(*parts, chat_template=_template("gemma4"))
    tokens = own | {"audio_token": "<|audio|>", "video_token": "<|video|>"}
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}
    vision = _SIZES | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "pooling_kernel_size": 2}
    by_layer = {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": len(tokenizer), "global_head_dim": 16}
    text = _text(tokenizer, use_bidirectional_attention=attention, **_BOTH_LAYERS, **by_layer)
    return processor, hf.Gemma4Config(vision_config=vision, text_config=text, audio_config=None, **ids)


def _llava():
    tokenizer = _tokenizer(["</s>", "<image>"], True, eos_token="</s>")
    images = hf.CLIPImageProcessor(size={"shortest_edge": 24}, crop_size={"height": 24, "width": 24})
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = hf.LlavaProcessor(images, tokenizer, chat_template=_template("llava_next"), **options)
    vision = _SIZES | {"model_type": "clip_vision_model", "image_size": 24, "patch_size": 8}
    text, ids = _text(tokenizer, model_type="llama"), {"image_token_index": processor.image_token_id}
    return processor, hf.LlavaConfig(vision_config=vision, text_config=text, vision_feature_layer=-1, **ids)


FAMILIES = {
    "smolvlm": _smolvlm,
    "smolvlm2": lambda: _smolvlm(is_second=True),
    "qwen2.5-vl": _qwen2_5_vl,
    "qwen3-vl": _qwen3_vl,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4-causal": lambda: _gemma4(None),
    "llava": _llava,
}


def save_model(family, folder):
    """Some projections start at zero, which would hide the pixels."""
    torch.manual_seed(0)
    processor, config = FAMILIES[family]()
    model = hf.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for weights in model.parameters():
            if weights.ndim > 1 and weights.std() < 0.1:
                weights.normal_(std=0.2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
