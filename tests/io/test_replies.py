"""Each provider's replies, and finding the final answer in what a model generated."""

import json
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pydantic import BaseModel

import calibrant
from calibrant import CalibrantWarning, ConfigError, InputError
from calibrant.adapters.files.predictions.production import rows_for
from calibrant.engine.config.data import DataSettings
from calibrant.model.bundle.contract import Contract

YES, NO = np.log([0.7, 0.2]).tolist()
TOP = {"Yes": YES, "No": NO}
LISTED = [{"token": token, "logprob": log} for token, log in TOP.items()]
STEP = LISTED[0] | {"top_logprobs": LISTED}
NO_YES = {"classes": ["no", "yes"]}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def sure(*texts):
    return [
        {"token": text, "logprob": -1e-6, "top_logprobs": [{"token": text, "logprob": -1e-6}]}
        for text in texts
    ]


def step(**chances):
    top = [{"token": token, "logprob": np.log(chance)} for token, chance in chances.items()]
    return top[0] | {"top_logprobs": top}


def chat(*steps, **message):
    logprobs = {"content": list(steps), "refusal": None}
    return {"choices": [{"message": {"role": "assistant"} | message, "logprobs": logprobs}]}


PROMPT = [None, {"7": {"logprob": -0.001, "rank": 1, "decoded_token": "No"}}]
BY_ID = {"9": {"logprob": YES, "decoded_token": "Yes"}, "7": {"logprob": NO, "decoded_token": "No"}}
TGI = [{"id": 9, "text": text, "logprob": log, "special": False} for text, log in TOP.items()]
GEMINI = [{"token": token, "logProbability": log} for token, log in TOP.items()]
SGLANG = [[log, 9, token] for token, log in TOP.items()]
COMPLETION = {"tokens": ["Yes"], "token_logprobs": [YES], "top_logprobs": [TOP]}
ECHO = {
    "tokens": ["No", ":", "Yes"],
    "token_logprobs": [None, -1, YES],
    "top_logprobs": [None, {":": -1}, TOP],
}
MESSAGE = {"type": "message", "role": "assistant", "content": [{"text": "Yes", "logprobs": [STEP]}]}
REPLIES = {
    "OpenAI": chat(STEP, content="Yes"),
    "the first of several choices": {
        "choices": [*chat(STEP)["choices"], *chat(*sure("No"))["choices"]]
    },
    "completions": {"choices": [{"text": "Yes", "logprobs": COMPLETION}]},
    "Responses": {"output": [{"type": "reasoning", "summary": []}, MESSAGE]},
    "Batch": {"response": {"status_code": 200, "body": chat(STEP)}, "error": None},
    "vLLM's server": {"prompt_logprobs": PROMPT} | chat(STEP),
    "vLLM": {"prompt_logprobs": PROMPT, "outputs": [{"token_ids": [9], "logprobs": [BY_ID]}]},
    "TGI": {"details": {"prefill": TGI[1:], "tokens": TGI[:1], "top_tokens": [TGI]}},
    "SGLang": {
        "meta_info": {
            "input_token_logprobs": SGLANG[1:],
            "output_token_logprobs": SGLANG[:1],
            "output_top_logprobs": [SGLANG],
        }
    },
    "Gemini": {
        "candidates": [
            {
                "content": {"parts": [{"text": "Yes"}]},
                "logprobsResult": {
                    "topCandidates": [{"candidates": GEMINI}],
                    "chosenCandidates": GEMINI[:1],
                },
            }
        ]
    },
    "Ollama": {"message": {"content": "Yes"}, "logprobs": [STEP]},
    "llama.cpp": {
        "content": "Yes",
        "completion_probabilities": [
            {
                "content": "Yes",
                "probs": [{"tok_str": "Yes", "prob": 0.7}, {"tok_str": "No", "prob": 0.2}],
            }
        ],
    },
    "LangChain": {"content": "Yes", "response_metadata": {"logprobs": {"content": [STEP]}}},
    "a token that is listed twice": chat(STEP | {"top_logprobs": [LISTED[0], *LISTED]}),
    "thinking": chat(*sure("<think>", "First guess", ":", " no", "…", "</think>", "\n\n"), STEP),
    "thinking that the prompt began": chat(*sure("no", "?", "</", "think", ">"), STEP),
    "a token that ends the thinking too": chat(
        *sure("no", "</think"), step(**{">Yes": 0.7, ">No": 0.2})
    ),
    "parsed reasoning": chat(*sure("No", "?", "▒"), STEP, reasoning_content="No?", content="Yes"),
    "a stream": {
        "chunks": [
            {"choices": [{"delta": {}, "logprobs": {"content": steps}}]}
            for steps in (sure("No"), sure(" doubt", ", "), [STEP])
        ]
    },
    "an envelope": {"log": {"output": "Yes", "raw": chat(STEP)}},
    "JSON": chat(*sure('{"why":"', "no, not at all", '","answer":"'), STEP, *sure('"}')),
}


def assert_read(rows):
    assert_allclose(np.exp(rows.logits[0]), [0.2, 0.7], rtol=1e-5)


@pytest.mark.parametrize("is_whole_row", [True, False])
@pytest.mark.parametrize("name", REPLIES)
def test_each_format_gives_the_answers_own_alternatives(read, name, is_whole_row):
    reply = REPLIES[name].get("chunks", REPLIES[name])
    record = REPLIES[name] if is_whole_row else {"reply": reply}
    assert_read(rows := read(lines(record), **NO_YES))
    assert_allclose(Contract(rows.schema).logits([reply], None), rows.logits)


def test_a_clients_own_object_and_an_echoed_prompt(read):
    class Completion(BaseModel):
        choices: Any
        usage: Any

    reply = Completion(choices=[{"logprobs": ECHO}], usage={"completion_tokens": 1})
    assert_read(rows := read(lines({"reply": reply.model_dump()}), **NO_YES))
    assert_allclose(Contract(rows.schema).logits([reply], None), rows.logits)


@pytest.mark.parametrize(
    "reply",
    [
        {"choices": [{"logprobs": {"content": None, "refusal": sure("No", ", I can't help")}}]},
        chat(*sure("No"), refusal="No, I can't help"),
        {"choices": [{"logprobs": None, "prompt_logprobs": PROMPT}]},
        {"choices": [{"logprobs": ECHO}]},
        chat(*sure("<think>", "No", ".")),
        chat(*sure("No", "."), reasoning_content="No.", content=None),
        chat(*sure("I say", " no", " over", " yes", ".")),
        {"message": {"thinking": "No, hmm", "content": ""}, "logprobs": sure("No", ", hmm")},
        {
            "choices": [
                chat(*sure("I guess", " yes", ". But wait"))["choices"][0]
                | {"finish_reason": "length"}
            ]
        },
        {"error": {"code": 429, "message": "No", "scores": [1]}},
        "Timeout: no reply",
        None,
    ],
)
def test_a_row_with_no_answer_is_counted_and_does_not_stop_the_file(read, reply):
    with pytest.warns(CalibrantWarning) as told:
        rows = read(lines({"reply": reply}, {"reply": chat(STEP)}), **NO_YES)
    assert "In 1 of 2 rows there is no answer" in str(told[0].message)
    assert np.ptp(rows.logits[0]) == 0
    assert_read(rows[1:])


def test_an_unknown_format_is_told_and_a_path_reads_it(read, write):
    path = write(lines({"reply": {"debug": {"asked": LISTED[1:], "got": [LISTED]}}}))
    for settings in ({}, {"score_columns": ["reply"], "score_kind": "log_probabilities"}):
        with pytest.raises(InputError, match=r"unknown format") as caught:
            read(path, **settings, **NO_YES)
        assert "--score-columns" in str(caught.value)
    assert_read(rows := read(path, score_columns=["reply.debug.got.0"], **NO_YES))
    assert_read(next(rows_for(Contract(rows.schema), path, DataSettings())))


def test_two_columns_of_replies_are_refused(read):
    with pytest.raises(InputError, match="each of 'small', 'large' could hold the scores"):
        read(lines({"small": chat(STEP), "large": chat(*sure("No"))}), **NO_YES)


def test_json_with_two_answers_needs_its_field_named(read, write):
    reply = chat(*sure('{"urgent": "', "no", '", "spam": "'), STEP, *sure('"}'))
    path = write(lines({"reply": reply}))
    with pytest.raises(InputError, match="--answer-field"):
        read(path, **NO_YES)
    assert_read(rows := read(path, answer_field="spam", **NO_YES))
    assert_read(next(rows_for(Contract(rows.schema), path, DataSettings())))
    assert_allclose(Contract(rows.schema).logits([reply], None), rows.logits)


def test_a_pattern_settles_text_that_names_several_classes(read):
    texts = ["I prefer B over A.", "A is more accurate than B.", "A clearly beats B.", "B."]
    content = lines({"answers": texts})
    with pytest.warns(
        CalibrantWarning, match="Several classes are named in 3 texts.*--answer-pattern"
    ):
        assert_allclose(np.exp(read(content, classes=["A", "B"]).logits), [[0.5 / 2, 1.5 / 2]])
    rows = read(content, classes=["A", "B"], answer_pattern=r"(?:^|prefer )([AB])\b")
    assert_allclose(np.exp(rows.logits), [[2.5 / 5, 2.5 / 5]])


def test_a_fit_in_python_keeps_its_pattern():
    logits, labels = calibrant.example_scores(1200, 2)
    texts = [[f"{'AB'[at]} beats {'BA'[at]}"] for at in logits.argmax(axis=1)]
    settings = {"classes": ["A", "B"], "methods": ["temperature"]}
    with pytest.raises(InputError, match="answer_pattern"):
        calibrant.fit(texts, labels, **settings)
    bundle = calibrant.fit(texts, labels, answer_pattern=r"^\w", **settings)
    assert bundle.predict(votes=[["B beats A"], ["A beats B"]]).label_names == ["B", "A"]
    with pytest.raises(ConfigError, match="not a regular expression"):
        calibrant.fit(texts, labels, answer_pattern="(", **settings)
    with pytest.raises(InputError, match="answer_field is for a language model"):
        calibrant.fit(logits, labels, answer_field="label")


@pytest.mark.parametrize(
    ("classes", "chances", "expected"),
    [
        (["safe", "toxic"], {"Safe": 0.55, "T": 0.4}, [0.55, 0.4]),
        (["1", "-1"], {"1": 0.55, "-": 0.4}, [0.55, 0.4]),
        (["good", "very good", "very bad"], {"good": 0.5, "very": 0.4}, [0.5, 0.2, 0.2]),
    ],
)
def test_a_runner_up_that_only_begins_a_class_keeps_its_mass(read, classes, chances, expected):
    rows = read(lines(chat(step(**chances))), classes=classes)
    assert_allclose(np.exp(rows.logits[0]), expected, rtol=1e-5)


@pytest.mark.parametrize(("field", "votes"), [("answer", [0, 1]), ("draft.answer", [1, 0])])
def test_a_field_is_the_outermost_of_its_name_or_else_on_its_path(read, field, votes):
    text = '{"draft": {"answer": "no"}, "answer": "yes"}'
    rows = read(lines({"answers": [text]}), answer_field=field, **NO_YES)
    assert_allclose(np.exp(rows.logits[0]), (np.array(votes) + 0.5) / 2)


def test_one_character_begins_a_chinese_class(read):
    rows = read(lines(chat(step(正=0.70, 负=0.29), *sure("面"))), classes=["正面", "负面"])
    assert_allclose(np.exp(rows.logits), [[0.70, 0.29]], rtol=1e-5)


@pytest.mark.parametrize(
    "logprobs",
    [
        {"9891": YES, "2201": NO},
        [{"9891": YES, "2201": NO}, {"128009": -0.001}],
        [{"9891": {"logprob": YES, "decoded_token": None}, "2201": {"logprob": NO, "rank": 2}}],
        {"content": [step(**{"token_id:9891": 0.7, "token_id:2201": 0.2}), *sure("token_id:2")]},
    ],
)
def test_token_ids_are_renamed(read, logprobs):
    content = lines(*({"logprobs": logprobs, "label": label} for label in ("yes", "no")))
    rows = read(content, label_map={"9891": "yes", "2201": "no"})
    assert (rows.schema.classes, rows.labels.tolist()) == (("no", "yes"), [1, 0])
    assert_read(rows)


def test_a_batch_is_joined_by_its_callers_key(read, write):
    batch = ({"id": f"batch_{n}", "custom_id": n} | REPLIES["Batch"] for n in "ba")
    path = write(lines(*batch), "batch.jsonl")
    for key in ("custom_id", "id"):
        rows = read(path, label_file=str(write(f"{key},label\na,no\nb,yes\n")))
        assert (rows.ids.tolist(), rows.labels.tolist()) == (["b", "a"], [1, 0])
    with pytest.raises(InputError, match=r"any order.*'custom_id'"):
        read(path, label_file=str(write("label\nno\nyes\n")))
