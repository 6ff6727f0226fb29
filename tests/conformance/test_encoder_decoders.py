"""T5 and BART, built tiny from their configs, against transformers' own pass over one text at a time."""

from contextlib import ExitStack
from functools import cache, partial

import pytest
import torch
import transformers
from tokenizers import processors

import worldprobe as wp
from tests.marks import thorough_except
from tests.tiny import END, tiny_tokenizer

assert_close = partial(torch.testing.assert_close, atol=2e-4, rtol=2e-4)

TEXTS = ["The cup is above the book", "The pen", "The lamp is in front of the key, behind the box"]
BEGUN = ["", " cup is above", " pen"]
PROMPTS = {"text": TEXTS, "decoder_text": BEGUN}
ANSWERS = [" in front of", " left", " the book"]
START, OPENING = 5, 6  # Any two tokens serve as the decoder's start and as BART's <s>.

on_every_family = pytest.mark.parametrize("family", thorough_except(["t5", "bart"], "t5"))


def tiny_encoder_decoder(family):
    """With three blocks in the encoder and two in the decoder, and a tokenizer that closes each text."""
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(f"$A {END}", special_tokens=[(END, 0)])
    settings = {"vocab_size": len(tokenizer), "d_model": 32, "pad_token_id": 0, "eos_token_id": 0}
    settings["decoder_start_token_id"] = START
    if family == "t5":
        config = transformers.T5Config(num_layers=3, num_decoder_layers=2, num_heads=4, d_kv=8, d_ff=32, **settings)
    else:
        sizes = {f"{side}_{name}": 4 for side in ("encoder", "decoder") for name in ("attention_heads", "ffn_dim")}
        sizes |= {"encoder_layers": 3, "decoder_layers": 2, "max_position_embeddings": 32, "forced_eos_token_id": None}
        config = transformers.BartConfig(**sizes, **settings)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
        # As drawn, a tied head would only repeat its input, whatever the encoder holds.
        for name, weight in model.named_parameters():
            if weight.ndim > 1:
                weight.data.normal_(std=0.1 if "shared" in name else 0.3)
    model.generation_config.forced_bos_token_id = OPENING if family == "bart" else None
    return model, tokenizer


@cache
def loaded(family):
    return wp.load_model(*tiny_encoder_decoder(family))


def ids(model, text):
    return model.tokenizer(text, add_special_tokens=False)["input_ids"]


def started(model, begun):
    return [START, *([OPENING] if model.model.config.model_type == "bart" else []), *ids(model, begun)]


@torch.no_grad()
def own_pass(model, text, decoder_tokens, edits=()):
    """Each site's states (steps, d) and the logits, by plain hooks. An edit is a site, a slice and a function."""
    found = {}

    def see(site, states):
        states = (states[0] if isinstance(states, tuple) else states)[0]
        for _, steps, change in (edit for edit in edits if edit[0] == site):
            states[steps] = change(states[steps])
        found[site] = states.clone()

    with ExitStack() as hooks:
        for side, part in {"encoder": model.model.get_encoder(), "decoder": model.model.get_decoder()}.items():
            blocks = part.block if hasattr(part, "block") else part.layers
            hooks.enter_context(blocks[0].register_forward_pre_hook(lambda _, args, s=side: see(f"{s}.0", args)))
            for layer, block in enumerate(blocks, start=1):
                after = partial(lambda site, _, __, output: see(site, output), f"{side}.{layer}")
                hooks.enter_context(block.register_forward_hook(after))
        inputs = model.tokenizer(text, return_tensors="pt")
        return found, model.model(**inputs, decoder_input_ids=torch.tensor([decoder_tokens]), use_cache=False).logits[0]


@on_every_family
@pytest.mark.parametrize("is_edited", [False, True])
def test_each_side_is_padded_and_edited_as_if_each_text_ran_alone(family, is_edited):
    model, vectors = loaded(family), 3 * torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
    with ExitStack() as stack:
        if is_edited:
            stack.enter_context(wp.intervene(model, "encoder.1", scale=-1, spans=[(4, 7)]))
            stack.enter_context(wp.intervene(model, "decoder.1", add=vectors, at="last"))
        read, means = wp.capture(model, PROMPTS), wp.capture(model, PROMPTS, "encoder.2", "mean")["encoder.2"]
        scores, generated = wp.score(model, PROMPTS, ANSWERS), wp.generate(model, PROMPTS, 4)
    assert list(read) == [*(f"encoder.{layer}" for layer in range(4)), *(f"decoder.{layer}" for layer in range(3))]
    for row, (text, begun, answer) in enumerate(zip(TEXTS, BEGUN, ANSWERS, strict=True)):
        start, tokens, new = started(model, begun), ids(model, answer), []
        edits = [("encoder.1", slice(1, 2), torch.neg), ("decoder.1", slice(len(start) - 1, None), vectors[row].add)]
        run = partial(own_pass, model, text, edits=edits if is_edited else ())
        states = run(start)[0]
        for site in read:  # The encoder is read before its closing token.
            assert_close(read[site][row], states[site][-2 if site.startswith("encoder") else -1])
        assert_close(means[row], states["encoder.2"][:-1].mean(dim=0))
        logits = run(start + tokens[:-1])[1][-len(tokens) :]
        assert_close(scores[row], logits.log_softmax(dim=1)[range(len(tokens)), tokens].sum())
        while len(new) < 4 and 0 not in new:
            new.append(int(run(start + new)[1][-1].argmax()))
        assert generated[row] == model.tokenizer.decode(new, skip_special_tokens=True)


@on_every_family
def test_a_saved_model_has_its_own_hidden_states_loss_and_answers(family, tmp_path):
    for part in tiny_encoder_decoder(family):
        part.save_pretrained(tmp_path)
    model = wp.load_model(tmp_path)
    assert (type(model), model.encoder_depth, model.depth, model.width) == (wp.EncoderDecoder, 3, 2, 32)
    inputs, start = model.tokenizer(TEXTS[0], return_tensors="pt"), started(model, "")
    labels = torch.tensor([start[1:] + ids(model, ANSWERS[0])])
    outputs = model.model(**inputs, labels=labels, output_hidden_states=True)
    read = wp.capture(model, TEXTS, ["encoder.2", "decoder.1"], at="all")
    assert_close(read["encoder.2"][0], outputs.encoder_hidden_states[2][0].mean(dim=0))
    assert_close(read["decoder.1"][0], outputs.decoder_hidden_states[1][0, len(start) - 1])
    own = outputs.logits.log_softmax(dim=2).gather(2, labels[..., None])[0, len(start) - 1 :].sum()
    assert_close(wp.score(model, TEXTS, ANSWERS)[0], own)
    own = model.model.generate(**inputs, max_new_tokens=3 + len(start), do_sample=False)[0, len(start) :]
    assert wp.generate(model, TEXTS, 4)[0] == model.tokenizer.decode(own, skip_special_tokens=True)


@on_every_family
@pytest.mark.parametrize(("over", "at", "step"), [("layers", [1], 1), ("encoder", "last", -2), ("decoder", "last", -1)])
def test_patching_equals_hooks(family, over, at, step):
    model, clean, corrupt = loaded(family), "The cup is above", "The book is below"
    found = wp.patch(model, [clean], [corrupt], " in front", over=over, layers=[1, 2], at=at)
    start, tokens = started(model, ""), ids(model, " in front")
    donors = own_pass(model, clean, start)[0]
    assert found.table["effect"].abs().min() > 1e-3
    for site, value in zip(found.table["site"], found.values[0], strict=True):
        edit = site, step % len(donors[site]), lambda _, donor=donors[site][step]: donor
        logits = own_pass(model, corrupt, start + tokens[:-1], [edit])[1][-2:]
        assert_close(value, logits.log_softmax(dim=1)[range(2), tokens].sum())


def test_a_direct_call_is_changed_in_order_or_refused():
    model = loaded("t5")
    inputs = {**model.tokenizer(TEXTS[0], return_tensors="pt"), "decoder_input_ids": torch.tensor([[START]])}
    with wp.intervene(model, "encoder.1", add=torch.ones(32)), wp.intervene(model, "encoder.1", scale=-1):
        direct = model.model(**inputs).logits[0]
    assert_close(direct, own_pass(model, TEXTS[0], [START], [("encoder.1", slice(None), lambda own: -(own + 1))])[1])
    with wp.intervene(model, "encoder.1", scale=0, at=1), pytest.raises(wp.InputError, match="A direct call"):
        model.model(**inputs)


def test_each_refusal_has_advice_that_works():
    model, (network, tokenizer) = loaded("t5"), tiny_encoder_decoder("t5")
    refused = {
        r"load_model\(model, tokenizer=tokenizer\)": lambda: wp.examine(network, TEXTS * 4, {"n": range(12)}),
        "AutoModelForSeq2SeqLM": lambda: wp.load_model(transformers.T5Model(network.config), tokenizer),
        '"encoder.0" to "encoder.3"': lambda: wp.capture(model, TEXTS, 1),
        r'intervene\(model, "decoder.1", add=vector\)': lambda: wp.steer(model, 1, torch.ones(32)).__enter__(),
        "Give positions as `at`": lambda: wp.capture(model, TEXTS, "decoder.1", at=[(0, 3)] * 3),
        "decoder_text": lambda: wp.generate(model, {"text": TEXTS, "images": TEXTS}),
        "Leave out chat=True": lambda: wp.generate(model, TEXTS, chat=True),
    }
    for advice, call in refused.items():
        with pytest.raises(wp.InputError, match=advice):
            call()
