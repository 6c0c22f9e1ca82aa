"""Cuts a long tool result or observation in the middle, where a log or a listing says least."""

from collections.abc import Container

from rollout.chat import images
from rollout.chat.template import Chat

MARK = "\n[... {:,} characters cut ...]\n"
LONGEST_TOKEN = 64  # in characters. It only keeps us from tokenising the whole of a huge text


def cut_around_images(content: str, most_tokens: int, chat: Chat, names: Container[str]) -> str:
    """None of the images in `names` is cut. The limit holds for each text between two of them."""
    pieces, done = [], 0
    for mark in images.MARK.finditer(content):
        if mark[1] in names:
            pieces += [cut_to(content[done : mark.start()], most_tokens, chat), mark[0]]
            done = mark.end()
    return "".join([*pieces, cut_to(content[done:], most_tokens, chat)])


def cut_to(text: str, most_tokens: int, chat: Chat) -> str:
    """The text, or its two ends with a mark between them, in at most `most_tokens`."""

    def ends(kept: int) -> str:
        head, tail = text[: kept - kept // 2], text[len(text) - kept // 2 :]
        return head + MARK.format(len(text) - kept) + tail

    kept, candidate = min(len(text), most_tokens * LONGEST_TOKEN), text
    if kept < len(text):
        candidate = ends(kept)
    while kept and (tokens := len(chat.encode(candidate))) > most_tokens:
        kept = kept * most_tokens // (tokens + 1)
        candidate = ends(kept)
    return candidate
