"""Starts MaxText's trainers through the adapter, one command line after another, and prints what stopped each."""

import json
import sys

from reader import maxtext_adapter


def error_of(arguments):
    try:
        maxtext_adapter.main(arguments)
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {error}"
    return "none"


if __name__ == "__main__":
    print("found:", json.dumps([error_of(arguments) for arguments in json.loads(sys.argv[1])]))
