"""`jaxmem ask` beside transformers with PEFT, each as a process of its own, on the same prompts.

    python -m experiments.ask_costs --folder runs/ask

Run it on a quiet machine, with the extra `peers`. The memory and the adapters are kept in the
folder, so only the first run makes them.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import tyro

PEER = """
import json, sys
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

job, batch, merged = json.load(open(sys.argv[1])), int(sys.argv[2]), sys.argv[3] == "True"
tokenizer = AutoTokenizer.from_pretrained(job["checkpoint"], padding_side="left")
base = AutoModelForCausalLM.from_pretrained(job["checkpoint"], dtype="float32")
model = PeftModel.from_pretrained(base, job["adapter"])
model = model.merge_and_unload() if merged else model
prompts, replies = job["prompts"], {}
order = sorted(range(len(prompts)), key=lambda n: len(prompts[n]))
for first in range(0, len(order), batch):
    some = order[first : first + batch]
    rows = tokenizer.pad({"input_ids": [prompts[n] for n in some]}, return_tensors="pt")
    with torch.inference_mode():
        ids = model.generate(**rows, max_new_tokens=128, do_sample=False, eos_token_id=job["stops"])
    texts = tokenizer.batch_decode(ids[:, rows["input_ids"].shape[1] :], skip_special_tokens=True)
    replies.update(zip(some, texts))
for n in range(len(prompts)):
    print(json.dumps({"answer": replies[n].strip()}))
"""
JAXMEM = sys.executable, "-m", "jaxmem"


class Cost(NamedTuple):
    seconds: float
    first: float
    """Seconds until the first answer was printed."""
    gigabytes: float
    answers: list[str]


def prepare(folder: Path) -> None:
    """One person of `personal` as a memory, and for each agent the peer's adapter and prompts."""
    import jax

    import jaxmem
    from jaxmem.data.cache import keep_compilations
    from jaxmem.data.personal import Personal, people, questions_about
    from jaxmem.data.progress import show_progress
    from jaxmem.data.records import Message
    from jaxmem.models.peft import write_adapter
    from jaxmem.rollout.reader import reader_prompt
    from jaxmem.store.opening import reader_for

    keep_compilations()
    person = people(Personal())[0]
    questions = [question.text for question in questions_about(person)]
    with show_progress() as report:
        (memory := jaxmem.Memory.open(folder / "memory", report=report)).learn(person)
        memory.export(folder / "weights", max_rank=None)
    base, asking = memory.opened.base, [Message("user", question) for question in questions]
    lora, template = reader_for(base, memory.opened.settings.agent("hybrid"))
    write_adapter(jax.device_get(lora), folder / "hybrid", base.folder, str(base.folder), None)
    found = zip(memory.replier.recall(asking, "hybrid"), questions, strict=True)
    read = (reader_prompt(template, base.tokenizer, x.lines, question) for x, question in found)
    bare = [memory.replier.chat_request([x], "none")[0].prompt for x in asking]
    for agent, prompts, stops in [
        ("hybrid", [evidence + asked for evidence, asked in read], base.tokenizer.line_ends),
        ("weights", bare, base.tokenizer.stop_tokens),
    ]:
        for count in (1, len(questions)):
            job = {"checkpoint": str(base.folder), "adapter": str(folder / agent), "stops": stops}
            job["prompts"] = prompts[:count]
            (folder / f"{agent}-{count}.json").write_text(json.dumps(job))
            (folder / f"{count}.txt").write_text("\n".join(questions[:count]))


def measure(*command: object) -> Cost:
    start, answers, first = time.monotonic(), [], 0.0
    process = subprocess.Popen(
        [*map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    for line in process.stdout or ():
        answers.append(json.loads(line)["answer"])
        first = first or time.monotonic() - start
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {command}")
    return Cost(time.monotonic() - start, first, usage.ru_maxrss * 1024 / 1e9, answers)


def main(
    folder: Path,
    counts: tuple[int, ...] = (1, 30),
    agents: tuple[str, ...] = ("hybrid", "weights"),
    peer_python: str = sys.executable,
) -> None:
    """Prints the median of five runs for one question, and one run for 30."""
    if not (folder / "weights-30.json").exists():
        # In another process, since a child's peak memory starts from its parent's.
        call = f"from experiments.ask_costs import *; prepare(Path({str(folder.absolute())!r}))"
        subprocess.run([sys.executable, "-c", call], check=True)
    for count in counts:
        for agent in agents:
            asked = "--questions", folder / f"{count}.txt", "--agent", agent, "--json"
            peer = peer_python, "-c", PEER, folder / f"{agent}-{count}.json"
            commands = {
                "jaxmem": (*JAXMEM, "ask", *asked, "--memory", folder / "memory"),
                "PEFT, one batch": (*peer, count, False),
            }
            if count > 1:
                commands["PEFT, merged, sorted batches of 8"] = (*peer, 8, True)
            measure(*commands["jaxmem"])  # which fills the cache of compilations
            runs = [[measure(*x) for x in commands.values()] for _ in range(5 if count == 1 else 1)]
            medians = [
                statistics.median(x.seconds for x in each) for each in zip(*runs, strict=True)
            ]
            for name, cost, seconds in zip(commands, runs[-1], medians, strict=True):
                same = sum(
                    x.removeprefix("found: ") == y
                    for x, y in zip(cost.answers, runs[-1][0].answers, strict=True)
                )
                print(
                    f"{count} with {agent}, {name}: {seconds:.1f} s (jaxmem takes "
                    f"{medians[0] / seconds:.2f} of that), first at {cost.first:.1f} s, "
                    f"{cost.gigabytes:.2f} GB, {same} answers as jaxmem's, "
                    f"the longest of {max(map(len, cost.answers))} characters",
                    flush=True,
                )


if __name__ == "__main__":
    tyro.cli(main)
