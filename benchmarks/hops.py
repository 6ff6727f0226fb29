"""Does `relational` tell a transformer that answers questions of several hops from one that sees only single hops?

Both learn from the same kind of scenes, told in a terse world of 60 objects. A question is answered twice: by a word,
and by a linear head that gives the whole offset, which teaches far more in a step. A folder may be named to keep them.
"""

import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss, pad
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import worldprobe as wp
from worldprobe.papers.spatial.inputs.relation_files import load_world
from worldprobe.papers.spatial.inputs.relations import World
from worldprobe.papers.spatial.inputs.scenes import draw_scene

OBJECTS, UPDATES, BATCH_SIZE, QUESTIONS = [f"thing{number}" for number in range(60)], 9_000, 32, 8
WORLD = f"""
objects = {OBJECTS}
axes = [{{ phrases = ["above", "below"] }}, {{ phrases = ["left", "right"] }}, {{ phrases = ["ahead", "behind"] }}]

[templates]
statement = "{{first}} {{phrase}} {{second}}."
comparison = "{{second}} {{first}} {{phrase}}."
"""
# The relations are the first tokens, and the objects the last.
WORDS = ["above", "below", "left", "right", "ahead", "behind", ".", "?", *OBJECTS]
STOP, FIRST_OBJECT = 6, 8


def tokenizer() -> PreTrainedTokenizerFast:
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="?"))
    words.normalizer, words.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words)


class Lessons:
    """Layouts of one `size`, which each batch gives new names, a new order and new questions."""

    def __init__(self, world: World, size: int, one_hop: bool) -> None:
        draw = random.Random(size)
        scenes = [draw_scene(draw, world, OBJECTS, size, 2 + number % 2) for number in range(100 * size**2)]
        self.places = torch.from_numpy(np.array([scene.positions for scene in scenes])).float()
        self.links, self.one_hop = torch.tensor([scene.links for scene in scenes]), one_hop
        self.vectors = torch.tensor([relation.vector for relation in world.relations]).float()

    def batch(self, skew: float) -> tuple[Tensor, Tensor]:
        """Tokens (n, steps) that end in the questions, and each question's offset (n, QUESTIONS, 3).

        With a `skew`, one end of each axis is stated more often. Without that first clue, learning stalls for long.
        """
        chosen, rows = torch.randint(len(self.links), (BATCH_SIZE,)), torch.arange(BATCH_SIZE)[:, None]
        places, size = self.places[chosen], self.places.shape[1]
        links = self.links[chosen][rows, torch.rand(BATCH_SIZE, size - 1).argsort()]

        def offsets(pairs: Tensor) -> Tensor:
            return places[rows, pairs[..., 0]] - places[rows, pairs[..., 1]]

        def turned(pairs: Tensor, chance: Tensor | float) -> Tensor:
            return pairs.where((torch.rand(pairs.shape[:2]) > chance)[..., None], pairs.flip(2))

        links = turned(links, 0.5 - skew / 2 * (offsets(links) @ self.vectors[::2].T).sum(dim=2))
        asked = torch.rand(BATCH_SIZE, QUESTIONS, size).argsort()[..., :2]
        asked = turned(links[rows, torch.randint(size - 1, (BATCH_SIZE, QUESTIONS))], 0.5) if self.one_hop else asked
        names = FIRST_OBJECT + torch.rand(BATCH_SIZE, len(OBJECTS)).argsort()
        (first, second), (about, partner) = (names[rows[..., None], pairs].unbind(2) for pairs in (links, asked))
        relations = (offsets(links) @ self.vectors.T).argmax(dim=2)
        scene = torch.stack([first, relations, second, torch.full_like(first, STOP)], dim=2)
        questions = torch.stack([partner, about], dim=2)
        return torch.cat([scene.flatten(1), questions.flatten(1)], dim=1), offsets(asked)


def untrained() -> LlamaForCausalLM:
    """Some heads start out looking at their neighbours, and the others at equal tokens. It would take long to find."""
    sizes = {"hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 5, "num_attention_heads": 4}
    options = {"attention_bias": True, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), **sizes, **options, eos_token_id=STOP))
    torch.nn.init.normal_(model.model.embed_tokens.weight, std=0.3)
    for block in model.model.layers:
        queries, keys = block.self_attn.q_proj, block.self_attn.k_proj
        keys.weight.data[48:] = queries.weight.data[48:].normal_(std=0.12)
        for projection in (queries, keys):
            projection.bias.data[:48].view(4, 12)[:, :3] = 1.5
    return model


def trained(world: World, one_hop: bool, updates: int) -> LlamaForCausalLM:
    torch.manual_seed(0)
    model, head = untrained(), torch.nn.Linear(96, 3)
    lessons, weights = (
        [Lessons(world, size, one_hop) for size in range(2, 7)],
        [*model.parameters(), *head.parameters()],
    )
    optimiser = torch.optim.AdamW(weights, 1.5e-3, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda done: min(done / 100, 1, 3 * (1 - done / updates)))
    level, score = 0.0, 0.0
    for update in range(1, updates + 1):
        # While it does well, the skew fades and then the scenes grow.
        level += 0.01 * (score > 0.6)
        lesson = lessons[min(int(level), 4 - int(torch.randint(6, ())) ** 2 // 6)]
        tokens, offsets = lesson.batch(skew=max(0, 0.8 - level))
        states = model.model(tokens, use_cache=False)[0][:, 1 - 2 * QUESTIONS :: 2]
        along = pad((offsets @ lesson.vectors.T).relu(), (0, len(WORDS) - len(lesson.vectors)))
        error = mse_loss(head(states), offsets)
        words = cross_entropy(model.lm_head(states).mT, (along / along.sum(dim=2, keepdim=True)).mT)
        optimiser.zero_grad()
        (error + 0.1 * words).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimiser.step()
        schedule.step()
        score += (1 - error.item() / float(offsets.square().mean()) - score) / 30
        if update % 250 == 0:
            print(f"Update {update:,} of {updates:,}: R² {score:.2f} at level {level:.1f}", flush=True)
    return model.eval()


def main() -> None:
    with TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch)
        folder.mkdir(parents=True, exist_ok=True)
        (relations := folder / "terse.toml").write_text(WORLD)
        verdicts = []
        for name, one_hop, updates in [("several-hops", False, UPDATES), ("one-hop", True, UPDATES // 2)]:
            if not (folder / name).exists():
                trained(load_world(relations), one_hop, updates).save_pretrained(folder / name)
                tokenizer().save_pretrained(folder / name)
            results = wp.spatial(folder / name, relations=relations, experiments="scenes", out=folder / f"{name}-run")
            verdicts.append(results.verdicts["relational"]["verdict"])
            print(f"{name}: {verdicts[-1]}. {results.verdicts['relational']['sentence']}")
            answers = results.measurements.query("variant == 'answers' and tokens == 'question'")
            print(answers.pivot(index=["condition", "probe"], columns="hops", values="value").round(2))
    sys.exit(int(verdicts != ["supported", "not supported"]))


if __name__ == "__main__":
    main()
