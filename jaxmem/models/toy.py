"""A small untrained checkpoint, for trying the trainer with no download."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import jax
import tokenizers
from tokenizers.pre_tokenizers import ByteLevel

from jaxmem.data.files import write_text
from jaxmem.models.config_json import decoder_config
from jaxmem.models.decoder import random_model
from jaxmem.models.export import write_tensors

_MOST_WORDS = 2000
_SPECIAL = ["<|start|>", "<|end|>"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def _tokenizer(texts: Iterable[str]) -> tokenizers.Tokenizer:
    """A token for each common word of `texts`, and bytes for all else."""
    split = ByteLevel(add_prefix_space=False)
    words = Counter(word for text in texts for word, _ in split.pre_tokenize_str(text))
    common = [word for word, _ in words.most_common(_MOST_WORDS)]
    spellings = dict.fromkeys([*_SPECIAL, *sorted(ByteLevel.alphabet()), *common])
    vocabulary = {spelling: number for number, spelling in enumerate(spellings)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = split, tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    return tokenizer


def write_toy_tokenizer(folder: Path, texts: Iterable[str]) -> int:
    """Writes a small tokenizer with a chat template, which can encode any text as bytes.

    Args:
        folder: where to write `tokenizer.json` and `tokenizer_config.json`.
        texts: their 2,000 most common words each get a token.

    Returns:
        The size of the vocabulary.
    """
    tokenizer = _tokenizer(["system\nuser\nassistant", *texts])
    chat = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": _CHAT_TEMPLATE,
        "eos_token": _SPECIAL[1],
    }
    write_text(folder / "tokenizer.json", tokenizer.to_str())
    write_text(folder / "tokenizer_config.json", json.dumps(chat))
    return tokenizer.get_vocab_size()


def write_toy_checkpoint(folder: Path, texts: Iterable[str], seed: int) -> None:
    """Writes an untrained Llama checkpoint of two layers and width 64, with its tokenizer.

    Args:
        folder: where to write it.
        texts: the source of the vocabulary, as for `write_toy_tokenizer`.
        seed: seeds the weights.
    """
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": write_toy_tokenizer(folder, texts),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    write_text(folder / "config.json", json.dumps(config))
    model = random_model(decoder_config(config), jax.random.key(seed), scan_layers=False)
    write_tensors(model, folder)
