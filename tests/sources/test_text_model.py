from pathlib import Path

import pytest
import torch
import transformers
from numpy.testing import assert_allclose

from calibrant.adapters.sources.text_model import TextModel
from calibrant.core.errors import ConfigError, InputError
from calibrant.engine.config.model import ComputeSettings, ModelSettings

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
TEXTS = ["good", "bad bad film film", "good film " * 20, "film bad"]
MODEL = {"kind": "transformers", "name": "bert"}


def save(architecture="BertForSequenceClassification", **options):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 12}
    depth = {"num_hidden_layers": 1, "num_attention_heads": 1, "initializer_range": 0.5}
    config = transformers.BertConfig(vocab_size=8, **sizes, **depth, **options)
    network = getattr(transformers, architecture)(config)
    network.save_pretrained("bert")
    Path("bert/vocab.txt").write_text("\n".join(WORDS))
    return network.eval().requires_grad_(False)


@pytest.fixture
def reviews():
    Path("reviews.tsv").write_text("text\tlabel\n" + "".join(f"{text}\tham\n" for text in TEXTS))
    return {"path": "reviews.tsv"}


def test_padded_batches_match_each_text_run_alone(extract, reviews):
    network = save(id2label={0: "spam", 1: "ham"})
    rows = extract(reviews, MODEL, batch_size=3)
    tokens = extract(reviews, MODEL | {"layer": "bert.encoder"}, batch_size=3).features
    assert (rows.schema.classes, rows.labels.tolist()) == (("spam", "ham"), [1] * 4)
    for row, text in enumerate(TEXTS):
        ids = torch.tensor([[2, *map(WORDS.index, text.split()[:10]), 3]])
        assert_allclose(rows.logits[row], network(ids).logits[0], atol=1e-4)
        assert_allclose(rows.features[row], network.bert(ids).pooler_output[0], atol=1e-4)
        assert_allclose(tokens[row], network.bert(ids).last_hidden_state[0].mean(0), atol=1e-4)


@pytest.mark.parametrize(
    ("precision", "embeddings", "linear"),
    [
        ("float32", torch.float32, torch.float32),
        ("bf16", torch.bfloat16, torch.bfloat16),
        ("fp16", torch.float32, torch.float16),
    ],
)
def test_weights_load_in_the_precision_and_texts_are_still_batched(precision, embeddings, linear):
    torch.manual_seed(0)
    save().bfloat16().save_pretrained("bert")
    exact, model = (
        TextModel(ModelSettings(**MODEL, precision=name), ComputeSettings(device="cpu"))
        for name in ("float32", precision)
    )
    outputs, network = model.predict(TEXTS), model._runner._network
    assert network.get_input_embeddings().weight.dtype == embeddings
    assert network.classifier.weight.dtype == linear and model._runner._batch_size > 1
    assert outputs.logits.dtype == outputs.features.dtype == "float32"
    assert_allclose(outputs.logits, exact.predict(TEXTS).logits, atol=0.1)


def test_a_model_with_no_trained_head_is_refused(extract, reviews):
    save("BertModel")
    with pytest.raises(ConfigError, match="not a trained classifier"):
        extract(reviews, MODEL)


def test_a_multi_label_model_needs_its_task_and_then_gives_a_logit_for_each_label(extract, reviews):
    network = save(problem_type="multi_label_classification", id2label={0: "spam", 1: "ham"})
    with pytest.raises(ConfigError, match=r"data\.task"):
        extract(reviews, MODEL)
    rows = extract(reviews | {"task": "multilabel"}, MODEL)
    assert rows.schema.is_multilabel and rows.indicators.tolist() == [[0, 1]] * 4
    Path("wide.csv").write_text("text,label_ham,label_spam\n" + f"{TEXTS[0]},,1\n")
    assert extract({"path": "wide.csv", "task": "multilabel"}, MODEL).truth.tolist() == [[1, -1]]
    ids = torch.tensor([[2, *map(WORDS.index, TEXTS[0].split()[:10]), 3]])
    assert_allclose(rows.probabilities[0], network(ids).logits[0].sigmoid(), atol=1e-4)


def test_a_folder_with_no_tokenizer_is_refused(extract, reviews):
    save()
    Path("bert/vocab.txt").unlink()
    with pytest.raises(ConfigError, match="tokenizer"):
        extract(reviews, MODEL)


def test_a_missing_text_or_column_is_named(extract):
    save()
    Path("texts.jsonl").write_text('{"body": "good"}\n{"body": null}\n')
    with pytest.raises(InputError, match=r"body.*model\.input"):
        extract({"path": "texts.jsonl"}, MODEL)
    with pytest.raises(InputError, match=r"2, column 'body' holds no text"):
        extract({"path": "texts.jsonl"}, MODEL | {"input": "body"})
