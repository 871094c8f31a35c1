"""Many templates strip the reasoning from earlier turns. Such a turn is trained in a chat that ends sooner."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from beam_jobs.chat.messages import Chat
from beam_jobs.chat.templates.formatting import ChatFormatter, Formatted
from beam_jobs.tasks.chats.base import ChatNotes
from shard_format.reasons import LeftOut, Note

_FEW = 4  # answers, whose texts cost less than finding those that are far
_STRIPPED = (LeftOut.REASONING, LeftOut.ASSISTANT_TEXT)


def expanded(
    chat: Chat,
    answers: list[int],
    formatter: ChatFormatter,
    noted: ChatNotes,
    far_in: Callable[[Formatted], set[int]],
) -> list[Formatted]:
    """Returns as few texts as train each of these answers whole, the shortest first.

    `far_in` gives the answers that start past the first row. They get no text, which would make the time quadratic.
    """
    whole = text = formatter.format(chat)
    if not noted.is_strict:
        return [replace(noted.checked(whole), trained=frozenset(answers))]
    if not whole.left_out or not answers:
        return [training(whole, answers, noted)]
    far = far_in(whole) if sum(is_stripped(whole, at) for at in answers) > _FEW else set()
    texts = []
    end = len(chat.messages)
    while answers:
        if answers[-1] == end - 1 and is_stripped(text, end - 1):  # even as the last turn
            noted.notes.add(Note.TURN_WITHOUT_REASONING)
            answers = answers[:-1]
        count = _needing_a_shorter_chat(chat, text, answers)
        if answers[count:]:
            texts.append(training(text, answers[count:], noted))
        noted.far_turns += [at for at in answers[:count] if at in far]
        if answers := [at for at in answers[:count] if at not in far]:
            end = answers[-1] + 1
            text = formatter.format(replace(chat, messages=chat.messages[:end]))
    if len(texts) > 1:
        noted.notes.add(Note.EXPANDED)
    return texts[::-1] if texts or not noted.far_turns else [training(whole, (), noted)]


def alone(chat: Chat, number: int, formatter: ChatFormatter, noted: ChatNotes) -> list[Formatted]:
    """Returns the chat as far as one answer, unless even that does not show the answer whole."""
    text = formatter.format(replace(chat, messages=chat.messages[: number + 1]))
    if noted.is_strict and is_stripped(text, number):
        noted.notes.add(Note.TURN_WITHOUT_REASONING)
        return []
    text = training(text, [number], noted)
    return [replace(text, turns={number: text.turns[number]})]


def is_stripped(text: Formatted, number: int) -> bool:
    return text.left_out.get(number) in _STRIPPED


def training(text: Formatted, answers: Iterable[int], noted: ChatNotes) -> Formatted:
    """What is stripped from the other answers is no loss: the model would not see it at inference either."""
    trained = frozenset(answers)
    left_out = {at: what for at, what in text.left_out.items() if at in trained or what not in _STRIPPED}
    return noted.checked(replace(text, left_out=left_out, trained=trained))


def _needing_a_shorter_chat(chat: Chat, text: Formatted, answers: list[int]) -> int:
    """Returns how many of the first answers do: up to the last that is stripped, and those that saw it whole."""
    count = max((place + 1 for place, at in enumerate(answers) if is_stripped(text, at)), default=0)
    if count:
        later = range(answers[count - 1], answers[-1])
        next_question = next((at for at in later if chat.messages[at]["role"] == "user"), -1)
        count = max(count, sum(at < next_question for at in answers))
    return count
