"""A tiny transformer, trained on scenes of two objects until it answers questions about either."""

import random
from functools import cache, partial
from itertools import chain

import torch

from tests.space import OBJECTS, SPACE
from tests.tiny import tiny_model, tiny_tokenizer
from tests.weights import load_weights

_IN_EXAMPLES = ("apple", "bowl", "cat", "dog", "car", "tree", "bird", "horse", "boat", "truck", "towel", "kettle")
_NOUNS = (*_IN_EXAMPLES, *OBJECTS)
_MOST_STEPS = 4000
# A lesson is a list of (token, mark). Given tokens are not trained on, and only judged ones count as answers.
_GIVEN, _TRAINED, _JUDGED = range(3)

_tokenizer = cache(tiny_tokenizer)


@cache
def _marked(text, mark):
    return [(token, mark) for token in _tokenizer()(text)["input_ids"]]


@cache
def _vocabulary():
    words = [f" {noun}" for noun in _NOUNS] + [f" is {relation.phrase} the" for relation in SPACE.relations]
    return sorted({token for text in [*words, "The", ". So", ".\n"] for token, _ in _marked(text, _GIVEN)})


def _echo(draw, step):
    """Words, and then a stretch of them again. Copying it takes the head that later finds a name's first mention."""
    words = draw.sample(_vocabulary()[: 24 + 4 * step], draw.randint(7, 13))
    again = words[(start := draw.randint(0, len(words) - 7)) : start + 7]
    return [(word, _GIVEN) for word in [*words, again[0]]] + [(word, _JUDGED) for word in again[1:]]


def _scenes(draw, step, count, skew=1):
    """With a `skew`, one end of each axis is stated more often, so that an object's role predicts the answer."""
    parts = []
    for _ in range(count):
        (a, b), relation = draw.sample(_NOUNS, 2), draw.choices(SPACE.relations, [skew, 1] * 3)[0]
        name, other, side = draw.choice([(a, b, relation), (b, a, SPACE.opposite(relation))])
        before, word, after = f" {side.phrase}".partition(f" {side.word}")
        question = ["The", f" {a}", f" is {relation.phrase} the", f" {b}", ". So the", f" {name}", " is"]
        parts += [(text, _GIVEN) for text in question] + [(before, _TRAINED), (word, _JUDGED)]
        parts += [(text, _TRAINED) for text in (f"{after} the", f" {other}", ".\n")]
    return list(chain.from_iterable(_marked(*part) for part in parts))


# The answer is an exclusive or of relation and role. Taught directly, it stays at chance for thousands of steps.
_STAGES = (
    (_echo, 32, 0.8),
    (partial(_scenes, count=1, skew=9), 32, 0.98),
    (partial(_scenes, count=1), 32, 0.95),
    (partial(_scenes, count=2), 16, 0.95),
    (partial(_scenes, count=7), 6, 0.98),
)


def _untaught_model(seed):
    shape = {"hidden_size": 64, "head_dim": 32, "num_attention_heads": 2, "num_hidden_layers": 3}
    rope = {"rope_type": "default", "rope_theta": 1e5}
    return tiny_model(seed=seed, **shape, initializer_range=0.1, tie_word_embeddings=True, rope_parameters=rope)


def taught_model():
    """The language model with the stored weights, which `train_transformer` made."""
    lm = _untaught_model(seed=0)
    load_weights(lm.model, "taught")
    return lm


def train_transformer(seed=0):
    lm = _untaught_model(seed)
    optimiser = torch.optim.AdamW(lm.model.parameters(), 2e-3, betas=(0.9, 0.98), fused=True)
    draw = random.Random(seed)
    for lesson, batch, goal in _STAGES:
        accuracy = 0.0
        for step in range(_MOST_STEPS):
            lessons = [torch.tensor(lesson(draw, step)) for _ in range(batch)]
            accuracy += (_learn(lm.model, optimiser, lessons) - accuracy) / 10
            if accuracy > goal:
                break
        else:
            raise RuntimeError(f"The accuracy is {accuracy:.2f} after {_MOST_STEPS} steps, short of {goal}.")
    return lm.model


def _learn(model, optimiser, lessons):
    tokens, marks = torch.nn.utils.rnn.pad_sequence(lessons, batch_first=True).unbind(2)
    scored = marks[:, 1:] != _GIVEN
    logits, wanted = model.lm_head(model.model(tokens, use_cache=False)[0][:, :-1][scored]), tokens[:, 1:][scored]
    torch.nn.functional.cross_entropy(logits, wanted).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()
    optimiser.zero_grad()
    return (logits.argmax(dim=1) == wanted)[marks[:, 1:][scored] == _JUDGED].float().mean().item()
