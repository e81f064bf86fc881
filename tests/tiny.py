"""A checkpoint small enough to test whole episodes on, made without any download."""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
import tokenizers
from safetensors.numpy import save_file

from jaxmem.data.bundled import calibration_pairs
from jaxmem.models.config_json import decoder_config
from jaxmem.models.decoder import Decoder

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "vocab_size": 520,  # more than the tokenizer has, as in Qwen
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "eos_token_id": 0,
}
HYBRID = CONFIG | {
    "model_type": "qwen3_5_text",
    "head_dim": 8,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 2 + ["full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
QWEN3_4B = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
# Short prompts and small shapes, so that an episode takes a moment.
SETTINGS = [
    "context_budget=64",
    "span_tokens=32",
    "extraction.pairs=2",
    "extraction.tokens=22",
    "extraction.question_tokens=5",
    "extraction.answer_tokens=3",
    "extraction.batch=2",
    "gated.slots=64",
    "gated.calibration_questions=200",
    "graft.neurons=48",
    "graft.calibration_tokens=1000",
    "ridge.layers=[-1]",
    "ridge.slots=48",
    "ridge.steps=2",
    "ridge.calibration_tokens=400",
    "ridge.batch_tokens=128",
    "sgd.layers=[-1]",
    "sgd.epochs=2",
    "sgd.learning_rate=0.1",
    "answering.max_tokens=4",
    "answering.batch=3",
    "answering.evidence_tokens=64",
    "summary.tokens=12",
    "acting.tokens=4",
    *(f"prompts.{name}.examples=[]" for name in ("extract", "read", "recall", "act")),
    *(f"prompts.{name}.system=Be brief." for name in ("extract", "read", "recall")),
]
_OF_EPISODES = ("context_", "summary", "acting", "prompts.read", "prompts.recall", "prompts.act")
_OF_MEMORIES = [
    *(s for s in SETTINGS if not s.startswith(_OF_EPISODES)),
    "prompts.extract.reply=Done",  # after this word, the random model starts a pair
    "graft.neurons=76",
    "answering.max_tokens=8",
    "answering.batch=2",
    "answering.context_tokens=192",
]


def of_rule(rule):
    return [s for s in _OF_MEMORIES if s.startswith(f"{rule}.")]


def memory_settings(rule="gated"):
    """A memory refuses those of the other rules."""
    common = (s for s in _OF_MEMORIES if not s.startswith(("gated.", "graft.", "ridge.", "sgd.")))
    return [*common, f"rule={rule}", *of_rule(rule)]


def write_checkpoint(folder: Path, config=CONFIG) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    texts = [f"{q} {a}" for q, a in calibration_pairs()]
    tokenizer.train_from_iterator(
        texts, vocab_size=500, special_tokens=SPECIAL, show_progress=False
    )
    tokenizer.add_tokens(["<think>"])  # added but not special, as in Qwen3
    tokenizer.save(str(folder / "tokenizer.json"))
    chat = {"chat_template": CHAT_TEMPLATE, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(chat))
    (folder / "config.json").write_text(json.dumps(config))

    rng, tensors = np.random.default_rng(0), {}

    def source(name, shape):
        scale = 0.5 if name.startswith(("lm_head", "model.embed")) else shape[-1] ** -0.5
        values = np.ones(shape) if "norm" in name else rng.normal(0, scale, shape)
        if name.endswith("A_log"):  # from heads that remember for long to heads that do not
            values = rng.permutation(np.linspace(-4, 2, *shape))
        tensors[name] = values.astype(np.float32)
        return tensors[name]

    Decoder(decoder_config(config), source, scan_layers=False)
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_locomo(path: Path, names="ab") -> Path:
    """Two short model-written conversations in LoCoMo's layout, quirks included."""

    numbers = itertools.count(1)

    def turn(speaker, text, **more):
        return {"speaker": speaker, "dia_id": f"D1:{next(numbers)}", "text": text, **more}

    conversation = {
        "speaker_a": "Ada",
        "speaker_b": "Bo",
        "session_10_date_time": "9:05 am on 2 June, 2023",
        "session_10": [turn("Bo", "I sold my <b>kayak</b> to a neighbour.")],
        "session_2_date_time": "1:56 pm on 8 May, 2023",
        "session_2": [
            turn("Ada", "I moved to Lima in 2019."),
            turn("Bo", "Look at this!", blip_caption="a photo of a red kayak"),
            turn("Ada", "My sister keeps bees and hens."),
        ],
        "session_11_date_time": "3:00 pm on 9 June, 2023",
    }
    qa = [
        {
            "question": "When did Ada move to Lima?",
            "answer": 2019,
            "category": 2,
            "evidence": ["D1:2"],
        },
        {
            "question": "What does Ada's sister keep?",
            "answer": "bees, hens",
            "category": 1,
            "evidence": ["D:1:04; D1:1", "D9:9", "D"],
        },
        {"question": "What did Ada sell?", "adversarial_answer": "a kayak", "category": 5},
        {"question": "What did Bo sell?", "answer": "a kayak", "category": 4},
        {"question": "What did Bo sell?", "answer": "a kayak", "category": 4},
    ]
    labels = {"observation": {"session_2": "LABEL"}, "session_summary": {"session_2": "LABEL"}}
    records = [{"sample_id": n, "conversation": conversation, "qa": qa, **labels} for n in names]
    path.write_text(json.dumps(records, indent=1))
    return path


if __name__ == "__main__":
    write_locomo(write_checkpoint(Path(sys.argv[1])) / "locomo.json")
