import pytest
from cli.in_process import exit_code


@pytest.fixture
def skerry(capfd):
    """Runs a command in this process, and gives its exit code, output and errors."""

    def call(*arguments):
        capfd.readouterr()
        return exit_code(*arguments), *capfd.readouterr()

    return call
