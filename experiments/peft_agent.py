"""The TMEM paper's agent in transformers and PEFT, as a careful user of them would write it.

It batches, keeps a KV cache, and can compute logits for the answers alone. The pair format's masks
and the prompts' tokens come from jaxmem, so that both sides do the same work. For the same reason
it is made to take jaxmem's tokens, and notes how much likelier its own first choice was.
"""

from typing import Any

import jax
import numpy as np
import peft
import torch
import transformers

from jaxmem.batching import take
from jaxmem.memory.rows import Pairs, WriteBatch, make_lesson, same_rows
from jaxmem.memory.sgd import Sgd
from jaxmem.models.fast_weights import FastWeights, Site
from jaxmem.rollout.episode import Trajectory
from jaxmem.rollout.params import Params
from jaxmem.sampling.constraints import Constraint
from jaxmem.tokens import Tokens, join

Ids = list[list[int]]
Row = tuple[list[int], int]
"""A sequence, and how many of its last tokens are learned."""


def rows_of(lesson: WriteBatch) -> list[Row]:
    sequences = join(lesson.prefix, lesson.rows.tokens).to_lists()
    return [
        row for row in zip(sequences, lesson.rows.targets.sum(1).tolist(), strict=True) if row[1]
    ]


@jax.jit
def _advanced(constraint: Constraint, states: Any, tokens: Any) -> tuple[Any, Any]:
    states = jax.vmap(constraint.advance)(states, tokens)
    return states, jax.vmap(constraint.finished)(states)


@jax.jit
def _allowed(constraint: Constraint, states: Any) -> Any:
    return jax.vmap(constraint.allowed)(states)


@jax.jit
def _lesson(params: Params, extracted: Tokens) -> WriteBatch:
    questions, answers = jax.vmap(params.extractor.grammar.parse)(extracted)
    repeated = jax.numpy.tril(jax.vmap(same_rows)(questions), -1).any(-1)
    pairs = Pairs(questions, answers, questions.length).where(~repeated)
    flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), pairs)
    return make_lesson(params.template, params.end, flat)


class _Constrained:
    """A constraint as `generate`'s logits processor and stopping criterion."""

    def __init__(self, constraint: Constraint, prompts: Tokens) -> None:
        self.constraint, self.states = constraint, jax.vmap(constraint.start)(prompts)
        self.lengths, self.done = np.zeros(len(prompts.ids), int), np.zeros(len(prompts.ids), bool)

    def mask(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        allowed = torch.from_dlpack(_allowed(self.constraint, self.states))
        return scores.masked_fill(~allowed, -torch.inf)

    def stop(self, ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        self.states, finished = _advanced(self.constraint, self.states, ids[:, -1].cpu().numpy())
        self.lengths += ~self.done
        self.done |= np.asarray(finished)
        return torch.tensor(self.done, device=ids.device)


class _Forced:
    """A logits processor that leaves only the given tokens.

    One near tie that rounds the other way would change all the work that follows it.
    """

    def __init__(self, tokens: Tokens, device: torch.device) -> None:
        self.ids, self.mask = (torch.tensor(np.array(x), device=device) for x in tokens)
        self.gaps: list[torch.Tensor] = []

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        step = len(self.gaps)
        given = self.ids[:, step, None].long()
        gap = scores.amax(1) - scores.gather(1, given)[:, 0]
        self.gaps.append(torch.where(self.mask[:, step], gap, 0))
        return torch.full_like(scores, -torch.inf).scatter(1, given, 0)


class Peer:
    def __init__(self, base: transformers.PreTrainedModel, rule: Sgd, adapters: int) -> None:
        base.generation_config = transformers.GenerationConfig(pad_token_id=0)
        layers = [layer % base.config.num_hidden_layers for layer in rule.layers]
        self.sites = [
            Site(layer, name) for layer in sorted(set(layers)) for name in rule.projections
        ]
        config = peft.LoraConfig(
            r=rule.rank,
            lora_alpha=rule.rank,
            target_modules=[f"{name}_proj" for name in rule.projections],
            layers_to_transform=sorted(set(layers)),
        )
        self.model = peft.get_peft_model(base, config, "0")
        for number in range(1, adapters):
            self.model.add_adapter(str(number), config)
        self.model.eval()
        self.rule, self.device, self._layers = rule, base.device, base.model.layers
        self._gaps: list[torch.Tensor] = []

    def largest_gap(self) -> float:
        """In nats, between a first choice and the token that was taken, since the last call."""
        gaps, self._gaps = self._gaps, []
        return float(torch.cat(gaps).max())

    def _factor(self, which: str, adapter: int, site: Site) -> torch.nn.Parameter:
        module = getattr(self._layers[site.layer].mlp, f"{site.projection}_proj")
        return getattr(module, f"lora_{which}")[str(adapter)].weight

    def load(self, adapter: int, delta: FastWeights) -> None:
        self.model.set_adapter(str(adapter))
        for site, change in delta.items():
            for which, factor in zip("AB", change, strict=True):
                self._factor(which, adapter, site).data.copy_(torch.from_dlpack(factor).T)

    def b_factors(self, adapter: int) -> dict[Site, np.ndarray]:
        return {
            s: self._factor("B", adapter, s).detach().cpu().numpy().T.copy() for s in self.sites
        }

    def _padded(self, sequences: Ids) -> dict[str, torch.Tensor]:
        """On the left, so that every row's answer is at its end."""
        flipped = Tokens.batch([ids[::-1] for ids in sequences])
        ids, mask = (torch.tensor(np.array(x), device=self.device).flip(1).long() for x in flipped)
        return {"input_ids": ids, "attention_mask": mask}

    def write(self, adapter: int, rows: list[Row], lean: bool = True) -> None:
        """`lean` computes logits at the answers alone, and not through `labels` at every token."""
        self.model.set_adapter(str(adapter))
        for site in self.sites:
            self._factor("A", adapter, site).requires_grad_(False)
        trained = [self._factor("B", adapter, site) for site in self.sites]
        optimizer, size = torch.optim.SGD(trained, self.rule.learning_rate), self.rule.batch
        for first in [*range(0, len(rows), size)] * self.rule.epochs:
            sequences, counts = zip(*rows[first : first + size], strict=True)
            inputs = self._padded(list(sequences))
            inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
            labels = inputs["input_ids"].clone()
            for row, count in zip(labels, counts, strict=True):
                row[:-count] = -100
            if lean:
                kept = torch.arange(-max(counts) - 1, -1, device=self.device)
                scores = self.model(**inputs, logits_to_keep=kept, use_cache=False).logits
                targets = labels[:, -max(counts) :].flatten()
                loss = torch.nn.functional.cross_entropy(scores.flatten(0, 1).float(), targets)
            else:
                loss = self.model(**inputs, labels=labels, use_cache=False).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    def decode(self, prompts: Ids, tokens: Tokens, *processors: Any, **options: Any) -> Ids:
        inputs, forced = self._padded(prompts), _Forced(tokens, self.device)
        options |= {"max_new_tokens": tokens.width, "logits_processor": [*processors, forced]}
        with torch.inference_mode():
            ids = self.model.generate(**inputs, do_sample=False, **options)
        self._gaps += forced.gaps
        return ids[:, inputs["input_ids"].shape[1] :].tolist()

    def _constrained(
        self, head: Tokens, prompts: Tokens, constraint: Constraint, tokens: Tokens
    ) -> list[Ids]:
        """Both are [episodes, rows, time], and episode n decodes under adapter n."""
        episodes, rows, _ = prompts.ids.shape
        prompts, tokens = jax.tree.map(lambda x: x.reshape(episodes * rows, -1), (prompts, tokens))
        rules = _Constrained(constraint, prompts)
        names = [str(n) for n in range(episodes) for _ in range(rows)]
        replies = self.decode(
            join(head, prompts).to_lists(),
            tokens,
            rules.mask,
            stopping_criteria=[rules.stop],
            **({"adapter_names": names} if episodes > 1 else {}),
        )
        cut = [reply[:length] for reply, length in zip(replies, rules.lengths, strict=True)]
        return [cut[first : first + rows] for first in range(0, len(cut), rows)]

    def episodes(
        self, ours: Trajectory, size: int, params: Params, segments: Any, questions: Tokens
    ) -> tuple[Ids, Ids, list[dict[Site, np.ndarray]]]:
        """All that is extracted and answered, and each B. `size` episodes decode as one batch."""
        extracted, answers, factors = [], [], []
        template, grammar, *_ = params.extractor
        empty = self.rule.init(params.model, params.rule).fast_weights
        drawn = jax.device_get((ours.steps.extraction.generation, ours.answers.generation))
        for first in range(0, len(questions.ids), size):
            group = slice(first, first + size)
            spans, asked, (pairs, replies) = take((segments.spans, questions, drawn), group)
            said = [[] for _ in range(size)]
            for adapter in range(size):
                self.load(adapter, empty)
            for step in np.flatnonzero(spans.mask.any((0, 2, 3))):
                prompts = template.fill(span=take(spans, (slice(None), step)))
                # In the scan, a step extracts from what the step before it read.
                tokens = take(pairs.tokens, (slice(None), step + 1))
                for n, rows in enumerate(
                    self._constrained(template.head, prompts, grammar, tokens)
                ):
                    said[n] += rows
                    self.write(n, rows_of(_lesson(params, Tokens.batch(rows, tokens.width))))
            prompts = params.template.fill(question=asked)
            answered = self._constrained(params.template.head, prompts, params.stop, replies.tokens)
            extracted += [row for rows in said for row in rows]
            answers += [row for rows in answered for row in rows]
            factors += map(self.b_factors, range(size))
        return extracted, answers, factors
