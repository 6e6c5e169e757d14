"""The service's `/docs`."""

import json
import re
from dataclasses import replace
from html import unescape

from fastapi.testclient import TestClient

from calibrant.core.rows import Schema
from calibrant.engine.fit.bundling import fit_bundle
from calibrant.serving import Service
from calibrant.serving.routes import Access, make_app
from tests.synthetic import as_rows, make_params, overconfident


def test_it_lists_every_class_and_shows_the_answer_to_its_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classes = tuple(f"<class {number}>" for number in range(10))
    rows = replace(as_rows(*overconfident(3000, 10, spread=5)), schema=Schema(classes))
    fit_bundle(rows[:1500], rows[1500:], make_params()).save("bundle")
    with Service("bundle", tmp_path / "logs") as service:
        app = make_app(service, Access(None, (), 10**6), lambda: True)
        page = (client := TestClient(app, "http://127.0.0.1")).get("/docs").text
        assert service.health()["rows_waiting"] == service.health()["rows_logged"] == 0
        body = json.loads(re.search(r"predict --json '(.*?)'</pre>", unescape(page))[1])
        shown = json.loads(unescape(re.search(r'class="answer">(.*?)</pre>', page, re.DOTALL)[1]))
        assert client.post("/predict", json=body | {"ids": shown["ids"]}).json() == shown
    assert tuple(map(unescape, re.findall(r"<li><bdi>(.*?)</bdi>", page))) == classes
    assert "`" not in page and "&lt;code" not in page
