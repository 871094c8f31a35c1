"""Tells a template's own markers from the same letters in a message, so that content cannot forge a turn.

Before rendering, a marker that content spells is swapped for a placeholder. After it, the markers that remain are
the template's: they become their aliases, and the placeholders become plain text again.
"""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from beam_jobs.chat.messages import END_THINK, THINK, Message
from beam_jobs.tokenizer.reference import KEY, Reference, alias

IMAGE_SLOT = f"i{KEY}i"  # in the text of a message, the mark of an image that it has
_PLACEHOLDER = re.compile(rf"k{KEY}(\d+)k")
_LOOKS_LIKE_ONE = re.compile(r"<[|｜][^<>\s]+?[|｜]>|<(?:start|end|beginning)_of_\w+>")


def _any_of(tokens: Iterable[str]) -> str:
    """Returns a pattern with one group, which matches the longest of the tokens, or nothing if there are none."""
    longest_first = sorted(tokens, key=lambda token: (-len(token), token))
    alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"
    return f"({alternatives})"


class Markers:
    def __init__(
        self, reference: Reference, *, trust_content: bool, trust_tokens: tuple[str, ...], of_images: Iterable[str] = ()
    ) -> None:
        """The tokens `of_images` are never trusted, as a model needs an image for each."""
        image_tokens = reference.markers.keys() & set(of_images)
        trusted = reference.trusted(trust_tokens) - image_tokens
        if trust_content:
            trusted = reference.markers.keys() - image_tokens
        specials = (reference.specials | image_tokens) - trusted
        self._reference = reference
        self.ids = reference.markers
        self.aliases = {text: alias(token_id) for text, token_id in self.ids.items()}
        self.pattern = re.compile(_any_of(self.ids))
        self._spellings = {token_id: text for text, token_id in self.ids.items()}
        self._leading = re.compile(rf"\s*{self.pattern.pattern}")
        self._run = re.compile(rf"(?:{self.pattern.pattern})+")
        self.untrusted = re.compile(_any_of(self.ids.keys() - trusted))
        self._specials = re.compile(_any_of(specials))
        in_answers = re.compile(_any_of(specials - {THINK, END_THINK}))
        self._hidden_from = {"user": self.untrusted, "tool": self.untrusted, "assistant": in_answers}

    def lacking(self, text: str) -> list[str]:
        """Returns what looks like a marker in a render, but is spelled in several tokens."""
        spelled = sorted(set(_LOOKS_LIKE_ONE.findall(text)) - self.ids.keys())
        return [marker for marker, ids in zip(spelled, self._reference.encode(spelled), strict=True) if len(ids) > 1]

    def hidden_in(self, text: str) -> Counter[str] | None:
        """Counts the markers that content spelled in a render, if there are any."""
        if KEY not in text:
            return None
        return Counter(self._spellings[int(token_id)] for token_id in _PLACEHOLDER.findall(text))

    def leading(self, text: str, at: int) -> re.Match[str] | None:
        """Matches the marker that comes next, after any white space, as group 1."""
        return self._leading.match(text, at)

    def through_first_run(self, text: str, eos: str | None) -> str:
        """Returns the text up to the end of its first markers, or up to EOS if that is among them."""
        run = self._run.search(text)
        if run is None:
            return text
        if eos and eos in run[0]:
            return text[: run.start() + run[0].index(eos) + len(eos)]
        return text[: run.end()]

    def protect_message(self, message: Message) -> Message:
        """Hides the markers that this message's role may not write."""
        pattern = self._hidden_from.get(message["role"], self._specials)
        is_only_role_and_content = len(message) == 2
        if is_only_role_and_content and not pattern.search(message["content"]):  # nearly always
            return message
        return self.protect(message, pattern)

    def protect(self, value: Any, pattern: re.Pattern[str] | None = None) -> Any:
        """Hides the special tokens, or what `pattern` matches, in every string of a JSON value."""
        if isinstance(value, str):
            return (pattern or self._specials).sub(self._placeholder, value)
        if isinstance(value, dict):
            return {self.protect(key, pattern): self.protect(item, pattern) for key, item in value.items()}
        if isinstance(value, list):
            return [self.protect(item, pattern) for item in value]
        return value

    def restore(self, text: str) -> str:
        """Turns the placeholders back into the text that they hid."""
        if KEY not in text:
            return text
        return _PLACEHOLDER.sub(lambda found: self._spellings[int(found[1])], text)

    def _placeholder(self, found: re.Match[str]) -> str:
        return f"k{KEY}{self.ids[found[0]]}k"
