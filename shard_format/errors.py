"""The errors that tokenmill raises on purpose. Each message gives the cause and the remedy."""

REPAIR_REMEDY = "`tokenmill verify --repair` rebuilds a shard, with --snapshot N if only an older snapshot has it."
RUN_AGAIN = "Nothing was harmed: run the same command again."


def one_line(text: str) -> str:
    return text.replace("\n", "\\n")


class TokenmillError(ValueError):
    """Each argument is a line of the message. A newline within one, as in a file's name, is spelled out."""

    exit_status = 1

    def __str__(self) -> str:
        return "\n".join(map(one_line, map(str, self.args)))


class UsageError(TokenmillError):
    """The settings are wrong, or do not fit the data."""

    exit_status = 2


class DataError(TokenmillError):
    """An input cannot be read, or the job cannot finish."""


class UnreadableError(DataError):
    """Reading failed in a way that a retry may fix."""


class StorageError(UnreadableError, OSError):
    """An object store refused a request or failed to answer it."""


class DatasetError(TokenmillError):
    """A prepared dataset is absent, unfinished, damaged or too new."""


class MissingFile(DatasetError):
    """A file that a dataset listed, or that a job wrote for itself, is not there."""

    @classmethod
    def at(cls, path: str) -> "MissingFile":
        return cls(
            f"{path} is missing. If a purge or `tokenmill clean` has just run, run the same command again. If this is "
            "a partial copy, copy the whole folder. " + REPAIR_REMEDY
        )
