"""Alerts reach mocks that enforce what Slack, Teams and Discord document of their webhooks."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from calibrant.adapters.chat_messages import Alert, body_for
from calibrant.adapters.webhook import Webhook


def units(text):
    return len(text.encode("utf-16-le")) // 2


def slack(body):
    """What is shown: `blocks`, or else `text`, in which `<...>` is a mention or a link."""
    assert body.keys() & {"text", "blocks"} and "<" not in body.get("text", "")
    assert all(one.keys() & {"text", "blocks"} for one in body.get("attachments", ()))
    assert len(body["blocks"]) <= 50
    for block in body["blocks"]:
        assert 0 < units(block["text"]["text"]) <= {"header": 150, "section": 3000}[block["type"]]
        assert block["text"]["type"] == "plain_text"
    return "\n".join(block["text"]["text"] for block in body["blocks"])


def teams(body):
    assert body["type"] == "message" and len(json.dumps(body)) < 28_000
    [attachment] = body["attachments"]
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    assert attachment["content"]["type"] == "AdaptiveCard" and attachment["content"]["version"]
    runs = (run for item in attachment["content"]["body"] for run in item.get("inlines", [item]))
    return "\n".join(run["text"] for run in runs)


def discord(body):
    assert 0 < units(body["content"]) <= 2000 and body["allowed_mentions"] == {"parse": []}
    assert all("id" in one for one in body.get("attachments", ()))
    return re.sub(r"\\(.)", r"\1", body["content"])


PATHS = {
    "/services/T01/B02/secret": slack,
    "/workflows/0a1b/triggers/manual/paths/invoke?sig=secret": teams,
    "/api/webhooks/123/secret": discord,
}


@pytest.fixture
def chat(tmp_path, monkeypatch):
    """Its address, and the messages that a person would see."""
    monkeypatch.chdir(tmp_path)
    shown = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            try:
                shown.append(PATHS[self.path](body))
                self.send_response(200)
            except (AssertionError, KeyError):  # Teams accepts a body, and then drops it
                self.send_response(202 if PATHS[self.path] is teams else 400)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}", shown
        server.shutdown()


@pytest.mark.parametrize("path", PATHS, ids=lambda path: PATHS[path].__name__)
@pytest.mark.parametrize("rest", ["", "😀" * 9000, "a line\n" * 900], ids=["short", "wide", "long"])
def test_an_alert_is_shown_with_its_model_and_its_text_as_it_is(chat, path, rest):
    address, shown = chat
    text = "Unknown label '<!channel> @everyone *a_b* [x](y)'."
    Webhook(address + path, "fraud-eu").post("rejected file", [text, rest])
    [message] = shown
    assert "fraud-eu: rejected file" in message and text in message


@pytest.mark.parametrize(
    ("url", "service"),
    [
        ("https://hooks.slack.com/triggers/E1/2/secret", slack),
        ("https://prod-1.westus.logic.azure.com:443/workflows/a", teams),
        ("https://a.b.environment.api.powerplatform.com/powerautomate/automations/a", teams),
        ("https://discordapp.com/api/v10/webhooks/1/secret?wait=true", discord),
    ],
)
def test_each_service_is_known_by_its_address(url, service):
    assert "Text." in service(body_for(url, Alert("spam", "shift", "Text.", "now")))


def test_any_other_receiver_gets_the_plain_fields_too():
    alert = Alert("spam", "shift", "A < b.", "now")
    body = body_for("https://relay.example/hook", alert)
    assert alert._asdict().items() <= body.items() and "A < b." in teams(body)
