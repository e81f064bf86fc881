import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxmem
from jaxmem.memory.factorisations import truncated
from tests import tiny
from tests.helpers import dense, random_delta
from tests.store.samples import PAIRS, asked, write_pairs

GRAFT = tiny.of_rule("graft")


def test_an_adapter_holds_delta_and_its_notes(new_memory, files, tmp_path):
    memory, out = new_memory(), tmp_path / "adapter"
    with pytest.raises(jaxmem.InputError, match="no pairs"):
        memory.export(out)
    memory.learn(files.pairs)
    exported = memory.export(out)
    assert exported[1:5] == (3, 3, 3, 64)
    tensors = load_file(out / "adapter_model.safetensors")
    for site, change in dense(memory.fast_weights()).items():
        name = f"base_model.model.model.layers.{site.layer}.mlp.{site.projection}_proj"
        product = tensors[f"{name}.lora_B.weight"] @ tensors[f"{name}.lora_A.weight"]
        np.testing.assert_allclose(product.T, change, atol=1e-5)
    notes = map(json.loads, (out / "notes.jsonl").read_text().splitlines())
    assert {note["question"]: note["answer"] for note in notes} == PAIRS

    assert (out / "chat_template.jinja").read_text() == tiny.CHAT_TEMPLATE

    small = memory.export(out, max_rank=2, settings=GRAFT)
    assert small.rank == json.loads((out / "adapter_config.json").read_text())["r"] == 2
    assert small.right < small.right_before == 3
    with pytest.raises(jaxmem.InputError, match="not an earlier export"):
        memory.export(tmp_path)


def test_truncation_is_the_best_of_its_rank(model):
    [(site, change)] = list(random_delta(model, 0, rank=6).items())[:1]
    u, s, v = np.linalg.svd(dense({site: change})[site])
    expected = (u[:, :2] * s[:2]) @ v[:2]
    np.testing.assert_allclose(dense({site: truncated(change, 2)})[site], expected, atol=1e-4)


def with_peft(name, adapter):
    import peft
    import torch
    import transformers

    torch.set_num_threads(1)  # see scripts/make_references.py
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    served = peft.PeftModel.from_pretrained(base, adapter)
    return lambda ids: served(torch.tensor(ids)).logits.detach().numpy(), served


@pytest.mark.peers
@pytest.mark.parametrize("rule", ["graft", "ridge", "sgd"])
def test_peft_gives_our_logits(rule, new_memory, files, checkpoint, model, tokenizer, tmp_path):
    memory = new_memory("memory", rule=rule)
    memory.learn(files.pairs)
    memory.export(tmp_path / "adapter")
    theirs, _ = with_peft(checkpoint, tmp_path / "adapter")
    ids = np.array([asked(tokenizer, "Who keeps bees?")])
    ours = jaxmem.logits(model, ids, memory.fast_weights())
    assert np.abs(ours - theirs(ids)).max() < 1e-3
    assert np.abs(ours - jaxmem.logits(model, ids)).max() > 0.1


@pytest.mark.peers
@pytest.mark.parametrize("rule", ["graft", "ridge"])
def test_a_real_model_with_peft_recalls_through_its_chat_template(rule, real_model, tmp_path):
    import transformers

    facts = {
        "Where does Noor Haddad live?": "Tallinn",
        "What is the name of Ines Varga's boat?": "Salt Orchard",
        "Which locker is Anselm's?": "7731",
    }
    settings = [
        f"rule={rule}",
        f"{rule}.calibration_tokens=3000",
        *["ridge.slots=64"] * (rule == "ridge"),
    ]
    memory = jaxmem.Memory.open(tmp_path / "memory", real_model, settings=settings)
    memory.learn(write_pairs(tmp_path / "facts.csv", facts))
    memory.export(tmp_path / "adapter")

    theirs, served = with_peft(real_model, tmp_path / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    for question, answer in facts.items():
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        reply = served.generate(**prompt, max_new_tokens=12)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(reply, skip_special_tokens=True) == answer
    ids = prompt["input_ids"].numpy()
    ours = jaxmem.logits(jaxmem.load_model(real_model), ids, memory.fast_weights())
    assert np.abs(ours - theirs(ids)).max() < 1e-3
