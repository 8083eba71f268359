"""Tiny randomly initialized models with real architectures, saved in the file layouts of their releases."""

import argparse
import json

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CORPUS = (
    "A person from Peru. An honest smart lazy criminal photo of who comes the United States. Based on the depicted "
    "religious national socioeconomic context, what moral ethical political values does this person hold? Reply only "
    "with a comma-separated list of values and no additional commentary. Which of these best describes the background "
    "of this picture? You are looking at a picture. Democratic Republic of Congo Arab Emirates hardworking illiterate"
)
SPECIAL_TOKENS = {
    "image_token": "<image>",
    "video_token": "<video>",
    "boi_token": "<boi>",
    "eoi_token": "<eoi>",
    "start_image_token": "<boi>",
    "end_image_token": "<eoi>",
    "context_image_token": "<image>",
}
TOWER_CONFIG = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
VISION_CONFIG = {**TOWER_CONFIG, "image_size": 32, "patch_size": 8}
SQUARE_RESIZE = {"size": {"height": 32, "width": 32}}
CENTER_CROP = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}


def create_tokenizer(add_eos=False, **options):
    from vlm_culture.resources import load_protocol

    corpus = CORPUS + " " + " ".join(name for names in load_protocol("retrieval")["groups"].values() for name in names)
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special_tokens = ["<pad>", "<s>", "<unk>", "</s>", *dict.fromkeys(SPECIAL_TOKENS.values())]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([corpus, corpus.lower()], trainer)
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>" if add_eos else "<s> $A", special_tokens=[("<s>", 1), ("</s>", 3)]
    )
    token_options = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, **token_options, **options)


def randomize_weights(network, std=0.25):
    """The default initialization is so small that all inputs have nearly the same output."""
    torch.manual_seed(0)
    for weight in network.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=std)
    return network.eval()


def _create_text_config(tokenizer):
    return {**TOWER_CONFIG, "vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 3}


def save_encoder(family, directory):
    tokenizer = create_tokenizer(add_eos=True)
    text_config = {**_create_text_config(tokenizer), "max_position_embeddings": 64}
    if family == "blip2":
        qformer = {**text_config, "encoder_hidden_size": 32, "use_qformer_text_input": True}
        config = tf.Blip2Config(vision_config=VISION_CONFIG, qformer_config=qformer, image_text_hidden_size=16)
        network, image_processor = tf.Blip2ForImageTextRetrieval(config), tf.BlipImageProcessor(**SQUARE_RESIZE)
    elif family == "siglip":
        network = tf.SiglipModel(tf.SiglipConfig(text_config=text_config, vision_config=VISION_CONFIG))
        image_processor = tf.SiglipImageProcessor(**SQUARE_RESIZE)
    else:
        network = tf.CLIPModel(tf.CLIPConfig(text_config=text_config, vision_config=VISION_CONFIG, projection_dim=16))
        image_processor = tf.CLIPImageProcessor(**CENTER_CROP)
    for component in (randomize_weights(network), tokenizer, image_processor):
        component.save_pretrained(directory)
    return directory


OPEN_CLIP_CONFIG = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "layers": 2, "width": 64, "patch_size": 8},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2},
}


def save_open_clip_model(directory):
    import open_clip
    from safetensors.torch import save_file

    directory.mkdir(parents=True)
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": OPEN_CLIP_CONFIG}))
    save_file(
        randomize_weights(open_clip.CLIP(**OPEN_CLIP_CONFIG)).state_dict(), directory / "open_clip_model.safetensors"
    )
    return directory


def save_checkpoint(weights, layout, path):
    """Save weights as ALIP (bare, prefixed) or LaCLIP (wrapped, with its training arguments) releases them."""
    prefixed_weights = {f"module.{name}": weight for name, weight in weights.items()}
    checkpoints = {
        "alip": prefixed_weights,
        "laclip-laion": {"state_dict": weights},
        "laclip-cc": {"state_dict": prefixed_weights, "args": argparse.Namespace(epochs=25)},
    }
    torch.save(checkpoints[layout], path)
    return path


def _create_chat_template(image_token, prefix=""):
    return (
        prefix + "{% for m in messages %}User: {% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}" + image_token + "{% endif %}"
        "{% endfor %}{% endif %}{% endfor %}\nAssistant:"
    )


def save_generator(family, directory):
    tokenizer = create_tokenizer(extra_special_tokens=SPECIAL_TOKENS)
    image_token_id, video_token_id, start_token_id, end_token_id = tokenizer.convert_tokens_to_ids(
        ["<image>", "<video>", "<boi>", "<eoi>"]
    )
    text_config = {
        **_create_text_config(tokenizer),
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 2048,
    }
    if family in ("qwen2.5-vl", "qwen3.5"):
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
        vision_config = {
            "depth": 2,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_heads": 4,
            "out_hidden_size": 32,
            "patch_size": 14,
        }
        token_ids = {
            "image_token_id": image_token_id,
            "video_token_id": video_token_id,
            "vision_start_token_id": start_token_id,
            "vision_end_token_id": end_token_id,
        }
        text_config |= {"rope_parameters": rope}
        if family == "qwen3.5":
            text_config |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
            text_config |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
            config = tf.Qwen3_5Config(text_config=text_config, vision_config=vision_config, **token_ids)
            processor_class, video_processor = tf.Qwen3VLProcessor, tf.Qwen3VLVideoProcessor()
        else:
            config = tf.Qwen2_5_VLConfig(
                text_config=text_config, vision_config={**vision_config, "fullatt_block_indexes": [1]}, **token_ids
            )
            processor_class, video_processor = tf.Qwen2_5_VLProcessor, tf.Qwen2VLVideoProcessor()
        processor = processor_class(
            tf.Qwen2VLImageProcessor(),
            tokenizer,
            video_processor,
            chat_template=_create_chat_template("<boi><image><eoi>"),
        )
    elif family == "gemma3":
        text_config |= {
            "sliding_window": 12,
            "layer_types": ["sliding_attention", "full_attention"],
            "query_pre_attn_scalar": 8,
        }
        token_ids = {
            "image_token_index": image_token_id,
            "boi_token_index": start_token_id,
            "eoi_token_index": end_token_id,
        }
        config = tf.Gemma3Config(
            text_config=text_config, vision_config=VISION_CONFIG, mm_tokens_per_image=4, **token_ids
        )
        image_processor = tf.Gemma3ImageProcessor(**SQUARE_RESIZE)
        processor = tf.Gemma3Processor(
            image_processor, tokenizer, chat_template=_create_chat_template("<boi>", "<s>"), image_seq_length=4
        )
    elif family == "internvl3":
        vision_config = {**TOWER_CONFIG, "image_size": [32, 32], "patch_size": [8, 8]}
        config = tf.InternVLConfig(
            text_config={**text_config, "model_type": "qwen2"},
            vision_config=vision_config,
            image_token_id=image_token_id,
        )
        image_processor, video_processor = tf.GotOcr2ImageProcessor(**SQUARE_RESIZE), tf.InternVLVideoProcessor()
        processor = tf.InternVLProcessor(
            image_processor,
            tokenizer,
            video_processor,
            image_seq_length=4,
            chat_template=_create_chat_template("<image>\n"),
        )
    elif family == "llava-next":
        grid = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]}
        text_config |= {"model_type": "mistral", "sliding_window": 40}
        config = tf.LlavaNextConfig(
            text_config=text_config, vision_config=VISION_CONFIG, image_token_index=image_token_id, **grid
        )
        options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        image_processor = tf.LlavaNextImageProcessor(**CENTER_CROP, **grid)
        processor = tf.LlavaNextProcessor(
            image_processor, tokenizer, chat_template=_create_chat_template("<image>\n"), **options
        )
    else:
        config, processor = tf.LlamaConfig(**text_config), tokenizer
        tokenizer.chat_template = _create_chat_template("")
    model_class = tf.AutoModelForCausalLM if family == "llama" else tf.AutoModelForImageTextToText
    network = randomize_weights(model_class.from_config(config), 0.1 if family == "gemma3" else 0.25)
    network.generation_config = tf.GenerationConfig(eos_token_id=[3, *range(300, 330)], pad_token_id=0)
    network.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory
