import sys

from tokenmill.cli import script

sys.exit(script())
