"""What the Flex Template's launcher runs."""

import logging
import sys

from beam_jobs.flex_template import launch_template

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    sys.exit(launch_template(sys.argv[1:]))
