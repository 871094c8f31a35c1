"""Follows pages of the manual in the current folder, as a reader would: `python -m tests.project.manual PAGE ...`.

An `sh` block runs in bash, and the `python` blocks share their names. A `yaml` block is saved as the file that its
first line names. An `output` block must match what the block before it printed, where `…` stands for any text. A `text`
block is not run.
"""

import contextlib
import io
import re
import subprocess
import sys
from pathlib import Path

FENCE = re.compile(r"^```(\w+)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def run_shell(code):
    done = subprocess.run(["bash", "-e", "-c", code], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, f"{code}ended with {done.returncode}:\n{done.stdout}"
    return done.stdout


def run_python(code, names):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, names)
    return printed.getvalue()


def shows(printed, expected):
    """Tells whether the expected lines were printed, one after another. Runs of white space count as one."""
    pieces = (re.escape(piece.strip()) for piece in " ".join(expected.split()).split("…"))
    return bool(re.search(".*?".join(pieces), " ".join(printed.split())))


def follow(pages):
    """Runs the pages' blocks in order, and returns how many results it checked."""
    names, printed, checked = {}, "", 0
    for page in pages:
        for language, code in FENCE.findall(Path(page).read_text()):
            if language == "sh":
                printed = run_shell(code)
            elif language == "python":
                printed = run_python(code, names)
            elif language == "yaml":
                Path(code.splitlines()[0].removeprefix("# ")).write_text(code)
            elif language == "output":
                assert shows(printed, code), f"{page} shows\n{code}but this was printed:\n{printed}"
                checked += 1
            else:
                assert language == "text", f"{page} has a block of {language}."
    return checked


if __name__ == "__main__":
    print(follow(sys.argv[1:]), "results are as shown.")
