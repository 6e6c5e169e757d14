"""The body of an alert, in the shape that the webhook's service shows."""

import html
import re
from collections.abc import Callable
from typing import Any, NamedTuple

Body = dict[str, Any]


class Alert(NamedTuple):
    """These fields are the body that a receiver of the user's own reads."""

    model: str
    event: str
    text: str
    time: str

    @property
    def title(self) -> str:
        """What a person sees first."""
        return f"Calibrant, {self.model}: {self.event}"


def body_for(url: str, alert: Alert) -> Body:
    """A known service gets its own keys alone, since each reads `attachments` in its own way.

    Any other URL gets them all, as it may be a relay to one of those.

    >>> alert = Alert("spam", "shift", "The data has shifted.", "2027-01-01T02:00:00+00:00")
    >>> body_for("https://discord.com/api/webhooks/1/secret", alert)["content"]
    '**Calibrant, spam: shift**\\nThe data has shifted.'
    """
    for pattern, shape in _SERVICES.items():
        if re.search(pattern, url):
            return shape(alert)
    shaped = {key: value for shape in _SERVICES.values() for key, value in shape(alert).items()}
    return shaped | alert._asdict()


def _slack(alert: Alert) -> Body:
    """Plain text has no mentions or links. `text` is what a notification shows."""
    heading, text = _cut(alert.title, 150), _cut(alert.text, 3000) or alert.event
    return {
        "text": html.escape(f"{heading}\n{text}", quote=False),
        "blocks": [
            {"type": kind, "text": {"type": "plain_text", "text": words, "emoji": False}}
            for kind, words in (("header", heading), ("section", text))
        ],
    }


def _teams(alert: Alert) -> Body:
    """An Adaptive Card, within 28 kB. A text run, unlike a text block, is not read as Markdown."""
    lines = _cut(alert.text, 3000).splitlines()[:40]
    card = {
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": [
            {"type": "TextBlock", "text": alert.title, "weight": "Bolder", "wrap": True},
            *(
                {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": line}]}
                for line in filter(None, lines)
            ),
        ],
    }
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}


def _discord(alert: Alert) -> Body:
    text = re.sub(r"[\\*~`|\[<>#]|(?<!\w)_|_(?!\w)", r"\\\g<0>", alert.text)  # Markdown's marks
    return {"content": _cut(f"**{alert.title}**\n{text}", 2000), "allowed_mentions": {"parse": []}}


def _cut(text: str, most: int) -> str:
    """At most so many UTF-16 code units, which is how these services count."""
    units = text.encode("utf-16-le")
    if len(units) <= 2 * most:
        return text
    return units[: 2 * most - 2].decode("utf-16-le", "ignore") + "…"


_SERVICES: dict[str, Callable[[Alert], Body]] = {
    r"//hooks\.slack(-gov)?\.com/|/services/T\w+/B\w+/|/api/webhooks/\d+/[\w-]+/slack": _slack,
    r"\.(logic\.azure|powerplatform|webhook\.office)\.com[:/]|/triggers/manual/paths/": _teams,
    r"/api(/v\d+)?/webhooks/\d+/[\w-]+": _discord,
}
