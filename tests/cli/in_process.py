"""Running the `skerry` command in the test's own process, which spares its start-up."""

import sys
from unittest.mock import patch

from skerry.cli.main import main


def exit_code(*arguments):
    with patch.object(sys, "argv", ["skerry", *map(str, arguments)]):
        try:
            main()
        except SystemExit as error:
            return error.code
    return 0
