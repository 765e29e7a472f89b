"""Random images and sounds for the models that take them, and what their processors need."""

from typing import Any

import numpy as np

_IMAGE_TOKENS = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
_SAMPLES_A_SECOND = 16000


def tokenizer_parts(config: dict[str, Any]) -> tuple[dict[int, str], dict[str, Any]]:
    """The tokens that a processor looks for, by number, and fields for tokenizer_config.json."""
    if config["model_type"] == "whisper":
        return {1: "<|startoftranscript|>", 2: "<|startofprev|>"}, {}
    if config["model_type"] == "gemma3":
        breaks = {count: "\n" * count for count in range(1, 5)}
        marks = {config[f"{name}_index"]: token for name, token in _IMAGE_TOKENS.items()}
        return breaks | marks, {"extra_special_tokens": _IMAGE_TOKENS}
    return {}, {}


def preprocessor(config: dict[str, Any]) -> dict[str, Any]:
    """The fields of preprocessor_config.json, if the model needs one."""
    if config["model_type"] == "whisper":
        return {"feature_extractor_type": "WhisperFeatureExtractor"}
    if config["model_type"] == "gemma3":
        size = dict.fromkeys(("height", "width"), config["vision_config"]["image_size"])
        return {"image_processor_type": "Gemma3ImageProcessor", "size": size}
    return {}


def request(prompt: list[int], config: Any) -> dict[str, Any]:
    """A prompt for vLLM, with the media of the model that has this config."""
    random = np.random.default_rng(len(prompt))
    if config.model_type == "whisper":
        sound = {"audio": (_tones(random), _SAMPLES_A_SECOND)}
        return {
            "encoder_prompt": {"prompt_token_ids": [0], "multi_modal_data": sound},
            "decoder_prompt": {"prompt_token_ids": prompt},
        }
    if config.model_type == "gemma3":
        # The last image is near the end, so that each layer's window holds it.
        end, mark = max(len(prompt) - 3, 0), [config.boi_token_index]
        cuts = [end // 3, end] if len(prompt) > 16 else [end]
        for cut in reversed(cuts):
            prompt = prompt[:cut] + mark + prompt[cut:]
        images = [_image(random, config.vision_config.image_size) for _ in cuts]
        return {"prompt_token_ids": prompt, "multi_modal_data": {"image": images}}
    return {"prompt_token_ids": prompt}


def _tones(random: np.random.Generator) -> Any:
    """30 seconds of chords, a new one for each key. Noise would give keys that are all alike."""
    seconds = np.arange(_SAMPLES_A_SECOND // 50) / _SAMPLES_A_SECOND
    pitches = 50 * 2 ** random.uniform(0, 7, (1500, 4, 1))
    chords = np.sin(2 * np.pi * pitches * seconds).mean(1) * np.hanning(len(seconds))
    return chords.ravel().astype(np.float32)


def _image(random: np.random.Generator, size: int) -> Any:
    from PIL import Image

    return Image.fromarray(random.integers(0, 256, (size, size, 3), dtype=np.uint8))
