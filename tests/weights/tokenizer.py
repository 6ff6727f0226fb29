"""How the tiny models' tokenizer is trained."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.space import ANTONYMS, OBJECTS, PAPER_OBJECTS, SHAPES, SPACE, UNRELATED_TEXTS, state
from tests.tiny import END
from worldprobe.papers.spatial.inputs.questions import questions, worked_examples
from worldprobe.papers.spatial.inputs.scenes import scenes


def _corpus() -> list[str]:
    nouns = [*OBJECTS, *PAPER_OBJECTS]
    texts = [*UNRELATED_TEXTS, *(f"The {noun}" for noun in nouns)]
    for world in (SPACE, ANTONYMS):
        reworded = [relation for wording in world.wordings.values() for relation in wording]
        phrases = [relation.phrase for relation in [*world.relations, *reworded, *world.composites()]]
        for phrase in [*phrases, *world.diagonals, *world.diagonal_parts]:
            texts += [state(("cup", "book"), phrase), *(state(("cup", "book"), phrase, t) for t in SHAPES.values())]
        texts += [worked_examples(world), *questions(world, {"train": [("cup", "book")]})["text"]]
    texts += scenes(SPACE, {"train": OBJECTS}, {"train": 40}, seed=0)["text"].tolist()
    # A word is another token after a space than at the start of a line.
    return texts + [f" {text}" for text in texts]


def trained_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=4096,  # More than the corpus can fill, so every word of it ends as one token.
        special_tokens=[END, "<|user|>", "<|assistant|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_corpus(), trainer)
    return tokenizer
