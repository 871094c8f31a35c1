"""Why a record was dropped or rejected, and what was noted about one that was kept.

The values are stored in manifests and receipts, and are summed across snapshots. Never reword one.
"""

import re
from collections.abc import Sequence
from enum import StrEnum


class Drop(StrEnum):
    """A valid record that gives nothing to keep."""

    HELD_OUT = "held out"
    BY_FORMATTER = "the formatter returned None"
    EMPTY_DOCUMENT = "the document is empty"

    PAGE_NOT_HTML = "page: it is not HTML"
    PAGE_IS_AN_ERROR = "page: the server gave an error, a redirect or no content"
    PAGE_CUT_SHORT = "page: the crawler stored only a part of it"
    PAGE_DAMAGED = "page: the response cannot be decoded"
    PAGE_TOO_LARGE = "page: it is too large"
    PAGE_TOO_DEEP = "page: it is nested too deeply"
    PAGE_TOO_COMPLEX = "page: it has too many elements, attributes or table cells"
    PAGE_WITHOUT_TEXT = "page: it has no main text"

    OTHER_SPLIT = "split: it is marked as test or validation data, which a new dataset with --split all would train"
    CONDITION = "where: the condition is not true"
    TOO_FEW_TOKENS = "short: under --min-tokens"
    EXACT_DUPLICATE = "exact duplicate"
    NEAR_DUPLICATE = "near duplicate"
    IN_OTHER_DATASET = "duplicate: a dataset of --dedup-against has it"
    READ_AGAIN = "duplicate: of a replaced file"  # a later unit accounts for it, so it is neither counted nor shown
    REMOVED = "removed: on request"
    REPLACED = "removed: its file was replaced"
    REMOVED_BEFORE = "removed: it came again after its removal"

    TOOL_CALL_LEFT_OUT = "the template left out a tool call; give a --chat-template that shows tools"
    PROMPT_LEFT_OUT = "the template left out a turn or the tools that the model was shown; give another --chat-template"
    REASONING_LEFT_OUT = "the template leaves out the answer's reasoning or words; give another --chat-template"
    IMAGE_LEFT_OUT = "the template left out an image; give a --chat-template that shows them in every turn"
    CONTEXT_NOT_IN_RECORD = "the model was shown more than the record holds, such as a hosted tool's results"
    RESULT_MISSING = "a call has no result, so a later call's would be taken for it"
    NO_ANSWER = "there is no answer to train"
    LABELLED_BAD = "the answer is labelled as a bad one; with --columns, the label is not read"
    CHAT_TOO_LONG = "the chat is longer than a row"
    NO_TURN_FITS = "no whole assistant turn fits in a row"
    PROMPT_FILLS_ROW = "the prompt fills the row"
    IMAGES_FILL_ROW = "the prompt's images fill the row; raise --max-target-length, or shrink them with --image-args"
    TOO_MANY_IMAGES = "the prompt has more images than --max-images-per-row"

    EMPTY_PROMPT = "the prompt is empty"
    PROMPT_TOO_LONG = "the prompt is longer than --max-prompt-length"

    EMPTY_ANSWER = "an answer is empty"
    SAME_ANSWERS = "the two answers are the same"
    SAME_ANSWERS_ONCE_CUT = "the two answers are the same once cut"
    PAIR_TOO_LONG = "the pair is longer than a row, with no earlier turn left to lose"
    PAIR_PROMPT_TOO_LONG = "the pair's prompt is longer than --max-prompt-length"
    NO_SHARED_PROMPT = "the two texts share no prompt"
    ANSWER_TOO_LONG = "an answer is longer than --max-target-length less --max-prompt-length"


class StageName(StrEnum):
    """The stages that other code knows by name. A drop's reason starts with its stage's name, whichever that is."""

    PAGE = "page"
    WHERE = "where"
    SPLIT = "split"
    FORMATTER = "formatter"
    QUALITY = "quality"
    CONTAMINATED = "contaminated"
    SHORT = "short"
    TASK = "unusable"  # no flag asked for these, and their reasons name no stage
    DUPLICATE = "duplicate"
    REMOVED = "removed"


USERS_STAGE = "stage "  # starts the name of one
_UNNAMED = {
    Drop.EXACT_DUPLICATE.value: StageName.DUPLICATE,
    Drop.NEAR_DUPLICATE.value: StageName.DUPLICATE,
    Drop.BY_FORMATTER.value: StageName.FORMATTER,
}


def stage_of(reason: str) -> str:
    name, is_named, _ = reason.partition(": ")
    return name if is_named else _UNNAMED.get(reason, StageName.TASK).value


def is_users_own(stage: str) -> bool:
    """Such a stage's reasons are in the user's words: there may be any number, and their details may quote a record."""
    return stage == StageName.FORMATTER or stage.startswith(USERS_STAGE)


def funnel_with(stages: Sequence[str]) -> tuple[str, ...]:
    """Returns all that can drop a record, in order, round these stages. A --where that is among them counts there."""
    before = [each for each in (StageName.WHERE, StageName.SPLIT, StageName.FORMATTER) if each not in stages]
    after = (StageName.SHORT, StageName.TASK, StageName.DUPLICATE, StageName.REMOVED)
    return tuple(map(str, dict.fromkeys([StageName.PAGE, *before, *stages, *after])))


def from_stage_on(stage: str, funnel: Sequence[str]) -> Sequence[str]:
    """Returns the stages whose drops this one has seen."""
    return funnel[funnel.index(stage) :] if stage in funnel else ()


class Rejection(StrEnum):
    """A record that cannot be used."""

    TOO_LARGE = "the record is too large"
    TOO_DEEP = "the record is nested too deeply"
    BAD_UNICODE = "the text is not valid Unicode"
    BAD_JSON_LINE = "the line is not valid JSON"
    NOT_AN_OBJECT = "the record is not an object"
    NOT_A_TF_EXAMPLE = "the record is not a tf.Example"
    ROW_UNLIKE_HEADER = "the row does not fit the header"
    CELL_OUT_OF_RANGE = "a cell is out of range"

    FORMATTER_FAILED = "the formatter failed"
    FORMATTER_GAVE_NO_DICT = "the formatter did not return a dict"

    BAD_EDIT = "a stage left the document unusable"
    EDITED_TWICE = (
        "a column that the text or the turns came from was edited, and so were they, by this stage or an earlier one"
    )
    ADDS_A_READ_COLUMN = "it adds a column that the task would read. Choose another name, or edit the turns"
    CONDITION_FAILED = "--where cannot be evaluated"

    MISSING_COLUMN = "a column is missing"
    NULL_COLUMN = "a column is null"
    AMBIGUOUS_COLUMN = "a column's name is ambiguous"
    NOT_TEXT = "a column is not text"

    TOKENIZER_FAILED = "the tokenizer fails on the text"

    NOT_TOKEN_IDS = "a column is not a list of token ids"
    NOT_NUMBERS = "a column is not a list of numbers"
    RAGGED_LISTS = "a column's lists differ in length"
    ID_OUTSIDE_VOCABULARY = "a token id is outside the vocabulary"
    TOKEN_COLUMN_SHAPE = "a token column does not fit its tokens"
    BAD_LABELS = "the labels or a mask do not fit the token ids"
    PACKED_ALREADY = "the token ids are several examples that were packed into one row"
    TOKEN_COLUMN_TYPE = "a token column does not fit its type"

    KEPT_NOT_A_NUMBER = "a kept column is not a finite number"
    NOT_A_VERDICT = "a kept label on a chat with several answers is neither true nor false"
    VERDICTS_DIFFER = "the kept `label` contradicts `kto_tag`"
    UNCLEAR_LABEL = "`label` may mark a bad answer, or be a class"
    UNCLEAR_CORRECT = "`correct` may mark a bad answer, or be a class"
    KEPT_NOT_JSON = "a kept column cannot be stored as JSON"

    BAD_PAYLOAD = "a column cannot be stored"
    NOT_MESSAGES = "a column is not a list of messages"
    BAD_JSON_FIELD = "a field is not valid JSON"
    NOT_PLAIN_JSON = "a field is not plain JSON"
    BAD_HISTORY = "`history` is not a list of [prompt, completion]"
    BAD_TOOLS = "`tools` is not a list of objects"
    NO_REASONING_SEPARATOR = "a completion lacks the reasoning separator"
    MEDIA = "images, audio and video are not supported"
    IMAGE_MISSING = "an image is missing"
    IMAGE_OUTSIDE = "an image's path leaves its folder"
    IMAGE_IS_AN_ADDRESS = "an image is given by its address, which is never fetched"
    IMAGE_UNREADABLE = "an image cannot be read"
    IMAGE_TOO_LARGE = "an image has too many pixels"
    IMAGE_REFUSED = "the model's processor refuses an image"
    IMAGES_UNLIKE_MARKS = "the marks do not match the images"
    IMAGE_IN_ANSWER = "an answer has an image, and this task takes them only in the prompt"
    MESSAGE_NOT_AN_OBJECT = "a message is not an object"
    UNKNOWN_ROLE = "a message has no known role"
    UNKNOWN_CHANNEL = "a message has no known channel"
    NO_CONTENT = "a message has no content"
    CONTENT_NOT_TEXT = "a message's content is not text"
    BAD_WEIGHT = "a message's weight is neither 0 nor 1"
    PARTIAL_LOSS = "a loss on only a part of a message is not supported"
    BAD_ARGUMENTS = "a tool call's arguments cannot be read"
    BAD_VARIABLES = "`chat_template_kwargs` is not an object"
    UNKNOWN_PART = "a part of a message is not understood"
    UNNAMED_TOOL_CALL = "a tool call has no name"
    NOT_THE_ASSISTANT = "only the assistant can reason or call tools"

    NO_TEMPLATE = "there is no chat template"
    TEMPLATE_REFUSES = "the chat template refuses the record"
    TURN_NOT_LOCATED = "an assistant turn cannot be located"
    PAIR_DIFFERS_IN_PROMPT = "the two chats differ in more than their answers"
    PROMPT_IS_ANSWERED = "the prompt ends with an answer that is neither the chosen nor the rejected one"
    NOT_A_PAIR = "the record does not have one better and one worse answer"
    NEEDS_LOSS_MASK = "an answer holds a tool's result, and the dataset has no loss mask"
    LABELS_NEED_LOSS_MASK = "`labels` masks some tokens, and the dataset has no loss mask"
    PROMPT_RENDERS_DIFFER = "the template renders the prompt differently for each answer"


OF_AN_IMAGE = tuple(each for each in Rejection if each.name.startswith("IMAGE"))
# What is said in brackets after these is in our own words, with at most a column's name. After any other it may quote
# the record, as an error of the user's formatter does.
_NEVER_QUOTING = (
    *(Rejection.TOO_LARGE, Rejection.TOO_DEEP, Rejection.BAD_UNICODE, Rejection.BAD_JSON_LINE, Rejection.NOT_TEXT),
    *(Rejection.NOT_AN_OBJECT, Rejection.ROW_UNLIKE_HEADER, Rejection.NULL_COLUMN, Rejection.FORMATTER_GAVE_NO_DICT),
    *(Rejection.NOT_MESSAGES, Rejection.MESSAGE_NOT_AN_OBJECT, Rejection.CONTENT_NOT_TEXT, Rejection.NO_TEMPLATE),
    *(Rejection.NOT_TOKEN_IDS, Rejection.NOT_NUMBERS, Rejection.RAGGED_LISTS, Rejection.TOKEN_COLUMN_SHAPE),
    *(Rejection.ID_OUTSIDE_VOCABULARY, Rejection.BAD_LABELS, Rejection.TOKEN_COLUMN_TYPE, Rejection.TURN_NOT_LOCATED),
    *(
        Rejection.PACKED_ALREADY,
        Rejection.IMAGES_UNLIKE_MARKS,
        Rejection.IMAGE_UNREADABLE,
        Rejection.IMAGE_TOO_LARGE,
        Rejection.IMAGE_REFUSED,
    ),
)
_ERROR_TYPE = re.compile(r"\w+(?=[()])")


def cause_without_text(cause: str) -> str:
    """Returns a rejection's cause, which is its reason and a detail in brackets, as it may be stored."""
    reason, _, detail = cause.partition(" (")
    if reason == Rejection.FORMATTER_FAILED and (error := _ERROR_TYPE.match(detail)):
        return f"{reason} ({error[0]})"
    return cause if reason in _NEVER_QUOTING else reason


class Note(StrEnum):
    """Something that was done to a record that was kept, or to a block."""

    CHAT_CUT = "the chat was cut to fit a row"
    TURNS_TOO_LONG = "some of the chat's turns were too long to become examples"
    EXPANDED = "the template strips earlier reasoning, so the chat became several examples"
    IN_WINDOWS = "the chat was longer than a row, and is trained in windows"
    TURN_FITS_NO_WINDOW = "assistant turns that fit no window, and are not trained"  # it counts turns
    TURN_NOT_TRAINED = "an answer is not trained, as it or its prompt is empty"
    TURN_WITHOUT_REASONING = "an answer is not trained, as the template leaves out its reasoning or words"
    UNTERMINATED = "the last answer has no end-of-turn token"
    ANSWER_CUT = "an answer was cut on the right"
    PROMPT_CUT = "the prompt was cut on the left"
    ONLY_JUDGED_ANSWER = "a kept label judges the last answer, so no earlier one is trained"
    EARLY_TURNS_CUT = "the prompt lost its earliest turns to fit"
    NEEDS_ITS_RECORD = "the prompt depends on its record's variables or message keys, so an export gives it as text"
    NO_ID = "the --id-column is missing or null, so the record has no id"
    NO_KEPT_VALUE = "a kept column or answer is missing or null"
    EMPTY_ANSWER = "an empty answer is trained"
    GLUED = "with no template, the prompt's end and the answer's start fused; part them in --prompt-template"
    NO_TEMPLATE_USED = "the pair's strings have no chat template, as in all this dataset; a new one would give it"
    RESULT_TRAINED = "a tool's result in an answer is trained"
    LABELS_IGNORED = "tokens whose label is -100 are trained, for lack of a loss mask; prepare anew with --loss-mask"
    NULLS_LEFT_OUT = "null keys, as Arrow adds, were left out of a tool's schema or arguments"
    MARK_AS_TEXT = "a message spells an image's mark and has no image, so the mark stayed text"
    EMAIL_MASKED = "an e-mail address was masked"
    IP_MASKED = "an IP address was masked"
    BLOCK_REDONE = "blocks that the reference redid, as the fast engine disagreed"


class LeftOut(StrEnum):
    """A part of a chat that its template does not write. These are counted among the notes."""

    REASONING = "the template left out reasoning"
    TOOL_CALL = "the template left out a tool call"
    WORDS_BESIDE_CALL = "the template has no place for words beside a tool call"
    TOOL_DEFINITIONS = "the template left out the tool definitions"
    SYSTEM_TEXT = "the template left out the text of a turn (system)"
    DEVELOPER_TEXT = "the template left out the text of a turn (developer)"
    USER_TEXT = "the template left out the text of a turn (user)"
    ASSISTANT_TEXT = "the template left out the text of a turn (assistant)"
    TOOL_TEXT = "the template left out the text of a turn (tool)"
