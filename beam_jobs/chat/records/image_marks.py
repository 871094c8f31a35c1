"""Gives each message its own images, with one mark in its text for each.

So a message is still text, and curation needs no second form. A mark in a message that has no image stays text, even
with --trust-content. Marks in answers and system turns count only if the questions have some, but too few.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from beam_jobs.bad_records import BadRecord
from beam_jobs.chat.messages import SETTING_ROLES, Chat, Message, images_of
from beam_jobs.chat.records.image_values import image_columns, images_in
from beam_jobs.chat.records.tracked_record import TrackedRecord
from beam_jobs.input_images import InputImage
from shard_format.images.policy import MARK
from shard_format.reasons import Note, Rejection
from shard_format.rows.payloads.images import IMAGES

Slot = InputImage | int | None  # a part's own image, or one of the column's: by its number, or else the next
_ANY_MARK = re.compile(r"<image>|<\|image\|>|<start_of_image>|<\|vision_start\|><\|image_pad\|><\|vision_end\|>")


def with_own_images(message: Message, slots: Sequence[Slot]) -> Message:
    """Takes images that come with no places. They go to the message's marks, or else before its text."""
    slots = (*message.get(IMAGES, ()), *slots)  # with parts too, the marks will not match
    content, marks = _ANY_MARK.subn(MARK, message["content"])
    return message | {"content": content if marks else MARK * len(slots) + content, IMAGES: slots}


def with_images(record: TrackedRecord, chat: Chat, *, in_answers: bool) -> Chat:
    """Hands out the record's column of images. Without `in_answers`, a mark in an answer is text."""
    if record.image_folders is None:
        return chat
    messages = chat.messages
    names = image_columns(record.columns, is_sure=True)
    column = [image for name in names for image in images_in(record.require(name), record.image_folders)]
    slots = [slot for message in messages for slot in message.get(IMAGES, ())]
    if not all(isinstance(slot, InputImage) for slot in slots):
        messages = _with_slots_filled(messages, slots, column)
    elif len(column) == len(slots) and _are_named_by(slots, column):
        messages = _with_slots_filled([_emptied(each) for each in messages], [None] * len(slots), column)
    elif column and column != slots:
        messages = _at_their_marks(messages, column, in_answers)
    for message in messages:
        if images_of(message):
            check_marks(message)
        elif MARK in message["content"]:
            record.notes.add(Note.MARK_AS_TEXT)
    return replace(chat, messages=messages)


def check_marks(message: Message) -> None:
    marks, images = message["content"].count(MARK), len(images_of(message))
    if marks != images:
        raise _unlike(marks, images, f"a {message['role']} turn")


def _are_named_by(slots: list[InputImage], column: list[InputImage]) -> bool:
    """Whether the parts have only the paths of the images that the column holds."""
    return all(isinstance(each.source, str) for each in slots) and all(
        isinstance(each.source, bytes) for each in column
    )


def _emptied(message: Message) -> Message:
    own = images_of(message)
    return message | {IMAGES: (None,) * len(own)} if own else message


def _with_slots_filled(messages: list[Message], slots: list[Slot], column: list[InputImage]) -> list[Message]:
    unnumbered, numbers = slots.count(None), {slot for slot in slots if isinstance(slot, int)}
    if numbers | set(range(unnumbered)) != set(range(len(column))) or (numbers and unnumbered):
        raise _unlike(unnumbered + len(numbers), len(column))
    waiting = iter(column)

    def filled(slot: Slot) -> InputImage:
        return next(waiting) if slot is None else column[slot] if isinstance(slot, int) else slot

    return [each | {IMAGES: tuple(map(filled, each[IMAGES]))} if IMAGES in each else each for each in messages]


def _at_their_marks(messages: list[Message], column: list[InputImage], in_answers: bool) -> list[Message]:
    """An answer or a system turn may only speak of a mark. With none in a question, the images start the first."""
    marks = [0 if IMAGES in each else len(_ANY_MARK.findall(each["content"])) for each in messages]
    roles = [message["role"] for message in messages]
    speakers = [("user", "tool"), ("user",), ("user", "tool", *SETTING_ROLES), *([roles] if in_answers else [])]
    choices = [[count * (role in own) for count, role in zip(marks, roles, strict=True)] for own in speakers]
    if not any(choices[0]) and "user" in roles and not any(IMAGES in each for each in messages):
        choices = [[len(column) * (at == roles.index("user")) for at in range(len(roles))]]
    counts = next((each for each in choices if sum(each) == len(column)), None)
    if counts is None:
        in_parts = sum(len(images_of(each)) for each in messages)
        raise _unlike(sum(choices[0]) + in_parts, len(column) + in_parts)
    waiting = iter(column)
    pairs = zip(messages, counts, strict=True)
    return [with_own_images(each, list(islice(waiting, count))) if count else each for each, count in pairs]


def _unlike(marks: int, images: int, where: str = "the record") -> BadRecord:
    detail = f"{where} has {marks} mark{'s' * (marks != 1)} and {images} image{'s' * (images != 1)}"
    return BadRecord(Rejection.IMAGES_UNLIKE_MARKS, detail, f"Give each image one {MARK} mark or one image part")
