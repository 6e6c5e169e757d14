from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tokenizers
import torch
import transformers
from numpy.testing import assert_allclose

from calibrant.core.errors import CalibrantWarning, ConfigError, InputError
from calibrant.engine.config.model import ModelSettings

TEXTS = ["good", "bad bad film film", "a good film, or not", "film {bad}"]
WORDS = {"neg": "bad", "pos": ["good", "so very fine"], "odd": "so very odd"}
MODEL = {"kind": "causal_lm", "name": "lm", "prompt": "Review: {text}\nIt is", "words": WORDS}
DATA = {"path": "reviews.csv"}


@pytest.fixture
def tokenizer():
    """It has whole words with their spaces, as GPT-2's does, and pads on the left."""
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator([" good bad film"] * 9, special_tokens=["<end>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner._tokenizer, eos_token="<end>", pad_token="<end>", padding_side="left"
    )
    tokenizer.chat_template = "user: {{ messages[0].content }}<end>model:"
    tokenizer.save_pretrained("lm")
    pd.DataFrame({"text": TEXTS, "label": "pos", "stars": 3}).to_csv("reviews.csv", index=False)
    return tokenizer


def save(tokenizer, architecture="GPT2LMHeadModel"):
    torch.manual_seed(0)
    sizes = {"n_positions": 64, "n_embd": 8, "n_layer": 1, "n_head": 1, "initializer_range": 0.5}
    network = getattr(transformers, architecture)(
        transformers.GPT2Config(vocab_size=len(tokenizer), pad_token_id=0, **sizes)
    )
    network.save_pretrained("lm")
    return network.eval().requires_grad_(False)


def log_probability(network, prompt, word):
    """The log-probability of a word's tokens, one at a time."""
    logs = [network(torch.tensor([prompt + word[:n]])).logits[0, -1] for n in range(len(word))]
    return sum(log.log_softmax(0)[token].item() for log, token in zip(logs, word, strict=True))


@pytest.mark.parametrize("batch_size", [1, 3])
def test_words_of_any_length_have_the_models_own_probabilities(extract, tokenizer, batch_size):
    network, encode = save(tokenizer), tokenizer.encode
    rows = extract(DATA, MODEL, batch_size=batch_size)
    assert (rows.schema.classes, rows.schema.scores) == (tuple(WORDS), "log_probabilities")
    assert len(encode(" good")) == 1 < len(encode(" so very fine"))
    for row, text in enumerate(TEXTS):
        prompt = encode(f"Review: {text}\nIt is")
        bad, good, fine, odd = (
            log_probability(network, prompt, encode(word))
            for word in (" bad", " good", " so very fine", " so very odd")
        )
        assert_allclose(rows.logits[row], [bad, np.logaddexp(good, fine), odd], rtol=1e-4)
        state = network.transformer(torch.tensor([prompt])).last_hidden_state[0, -1]
        assert_allclose(rows.features[row], state, atol=1e-4)
    named = extract(DATA, MODEL | {"layer": "transformer.ln_f"}, batch_size=batch_size)
    assert_allclose(named.features, rows.features, atol=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_gives_nearly_the_same_outputs(extract, tokenizer, precision):
    save(tokenizer)
    model = MODEL | {"layer": "transformer.ln_f"}
    exact, rows = extract(DATA, model), extract(DATA, model | {"precision": precision})
    assert rows.logits.dtype == np.float32 and (rows.logits != exact.logits).any()
    assert_allclose(rows.logits, exact.logits, rtol=0.03)
    assert_allclose(rows.features, exact.features, atol=0.15)


def test_chat_other_columns_and_a_text_that_spells_a_special_token(extract, tokenizer):
    network, encode = save(tokenizer), tokenizer.encode
    Path("reviews.csv").write_text("text,stars\ngood,3\na <end>,1\n")
    rows = extract(DATA, MODEL | {"prompt": '{stars}: {text} {"a": 1}', "chat": True})
    prompts = [
        encode('user: 3: good {"a": 1}<end>model:'),
        [*encode("user: 1: a <"), *encode('end> {"a": 1}<end>model:')],
    ]
    expected = [log_probability(network, prompt, encode("bad")) for prompt in prompts]
    assert_allclose(rows.logits[:, 0], expected, rtol=1e-4)


def test_a_long_text_is_truncated_and_the_question_stays(extract, tokenizer):
    network, encode = save(tokenizer), tokenizer.encode
    Path("reviews.csv").write_text("text\nfilm" + " film" * 99)
    with pytest.warns(CalibrantWarning, match="truncated"):
        rows = extract(DATA, MODEL | {"words": {"neg": "bad", "pos": "good"}})
    tail = encode("\nIt is")
    prompt = encode("Review:" + " film" * 99)[: 64 - len(tail)] + tail
    assert rows.logits[0, 0] == pytest.approx(
        log_probability(network, prompt, encode(" bad")), rel=1e-4
    )


def test_truncation_spares_the_other_columns(extract, tokenizer):
    network, encode = save(tokenizer), tokenizer.encode
    Path("reviews.csv").write_text("text,stars\nfilm" + " film" * 99 + ",3")
    model = MODEL | {"prompt": "{text}? {stars}:", "words": {"neg": "bad", "pos": "good"}}
    with pytest.warns(CalibrantWarning, match="truncated"):
        rows = extract(DATA, model)
    tail = encode("? 3:")
    prompt = encode("film" + " film" * 99)[: 64 - len(tail)] + tail
    assert rows.logits[0, 0] == pytest.approx(
        log_probability(network, prompt, encode(" bad")), rel=1e-4
    )


def test_settings_that_would_mislead_are_refused(extract, tokenizer):
    save(tokenizer)
    with pytest.raises(ValueError, match="needs a place"):
        ModelSettings(**MODEL | {"prompt": "It is"})
    with pytest.raises(ValueError, match="two or more classes"):
        ModelSettings(**MODEL | {"words": {"pos": "good"}})
    with pytest.raises(InputError, match=r"Did you mean 'stars'.*model\.prompt"):
        extract(DATA, MODEL | {"prompt": "{star}"})
    with pytest.raises(ConfigError, match="count for both"):
        extract(DATA, MODEL | {"words": {"neg": "good film", "pos": "good"}})
    with pytest.raises(ConfigError, match=r"Remove data\.classes"):
        extract(DATA | {"classes": ["pos", "neg", "odd"]}, MODEL)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=len(tokenizer), initializer_range=0.5, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained("lm")
    with pytest.raises(ConfigError, match="not a causal language model"):
        extract(DATA, MODEL)


def test_a_classifier_that_pads_on_the_left_is_the_same_in_any_batch(extract, tokenizer):
    network = save(tokenizer, "GPT2ForSequenceClassification")
    rows = extract(DATA | {"ignore_labels": True}, {"kind": "transformers", "name": "lm"})
    alone = [network(**tokenizer(text, return_tensors="pt")).logits[0] for text in TEXTS]
    assert_allclose(rows.logits, alone, atol=1e-4)


def test_roberta_is_truncated_to_the_positions_that_it_can_use(extract, tokenizer):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.RobertaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=12, pad_token_id=0, **sizes
    )
    network = transformers.RobertaForSequenceClassification(config).eval().requires_grad_(False)
    network.save_pretrained("lm")
    Path("reviews.csv").write_text("text\n" + (text := "film" + " film" * 30))
    rows = extract(DATA, {"kind": "transformers", "name": "lm"})
    assert_allclose(
        rows.logits, network(torch.tensor([tokenizer.encode(text)[:11]])).logits, atol=1e-6
    )
