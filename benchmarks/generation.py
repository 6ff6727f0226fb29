"""Generation in plain batches, against transformers' own `generate` with its cache. Both must give the same texts."""

from functools import partial

import worldprobe as wp
from benchmarks.timing import print_machine, seconds, take_turns
from tests.space import UNRELATED_TEXTS

# GPT-Neo cannot take the prefix tree.
MODEL = "EleutherAI/gpt-neo-125m"
NEW_TOKENS = 32


def with_transformers(lm: wp.LanguageModel, prompts: list[str]) -> list[str]:
    """One batch, padded on the left."""
    batch = lm.tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    whole = lm.model.generate(
        **batch, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=lm.tokenizer.pad_token_id
    )
    return lm.tokenizer.batch_decode(whole[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    print_machine()
    lm = wp.load_model(MODEL, device="cpu")
    lm.tokenizer.pad_token = lm.tokenizer.eos_token
    texts = list(UNRELATED_TEXTS)
    parts = {"One prompt": texts[:1], "Short prompts": texts}
    parts["Prompts of many lengths"] = [" ".join(texts[first:]) for first in range(len(texts))]
    for title, prompts in parts.items():
        calls = {
            "ours": partial(wp.generate, lm, prompts, NEW_TOKENS),
            "theirs": partial(with_transformers, lm, prompts),
        }
        if calls["ours"]() != calls["theirs"]():
            raise SystemExit("Our texts differ from those of transformers.")
        times = take_turns({name: partial(seconds, call) for name, call in calls.items()}, rounds=5)
        lengths = [len(tokens) for tokens in lm.tokenizer(prompts)["input_ids"]]
        print(f"{title}: {len(prompts)} of {min(lengths)} to {max(lengths)} tokens, {NEW_TOKENS} new tokens each")
        print(f"  worldprobe {times['ours']:.2f} s, transformers {times['theirs']:.2f} s; the texts are the same")
        print(f"  speed against transformers: {times['theirs'] / times['ours']:.2f}x", flush=True)


if __name__ == "__main__":
    main()
