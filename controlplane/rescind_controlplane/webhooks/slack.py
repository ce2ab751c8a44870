"""A message as the body that Slack's incoming webhooks take."""

from typing import Any

from rescind_controlplane.webhooks.messages import Message

# Slack refuses a whole message in which a text or a button's URL has more characters than this.
_LONGEST = 3000


def body(message: Message) -> dict[str, Any]:
    """Users' words are never formatted. The fallback `text` is what a phone's notification shows."""
    blocks: list[dict[str, Any]] = [{"type": "header", "text": _plain(message.title)}]
    blocks += [{"type": "section", "text": _plain(line)} for line in message.lines if line.strip()]
    if message.url and len(link := f"<{_escaped(message.url)}|Open in Rescind>") <= _LONGEST:
        # A link, since Slack reports a button's press to an app, and a webhook has none to answer.
        blocks.append({"type": "section", "text": {"type": "mrkdwn", "text": link, "verbatim": True}})
    text = _plain(f"{message.title}. {message.subject}" if message.subject else message.title)["text"]
    as_it_is = {"mrkdwn": False, "parse": "none", "unfurl_links": False, "unfurl_media": False}
    return {"text": text, "blocks": blocks, **as_it_is}


def _plain(text: str) -> dict[str, Any]:
    text = _escaped(text)
    # Slack may count in UTF-16, where some characters are two.
    if len(units := text.encode("utf-16-le", "replace")) > 2 * _LONGEST:
        text = units[: 2 * (_LONGEST - 1)].decode("utf-16-le", "ignore")
        head, mark, tail = text.rpartition("&")
        text = (head if mark and ";" not in tail else text) + "…"
    return {"type": "plain_text", "text": text, "emoji": False}


def _escaped(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
