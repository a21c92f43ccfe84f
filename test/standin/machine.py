"""A process that has the stand-in, in which a test calls its own functions."""

import json
import pickle
import sys
import traceback

import pytest

from inductor_rocm.runtime.processes import Child, replying

_PATIENCE_SECONDS = 900


class Machine:
    def __init__(self, cards, variables):
        """Each card is a product's name, or the fields of a `Card`."""
        cards = [{"product": card} if isinstance(card, str) else card for card in cards]
        variables = {name: str(value) for name, value in variables.items()}
        variables |= {"STANDIN_CARDS": json.dumps(cards), "STANDIN_PYTHON": sys.executable}
        self._child = Child([sys.executable, "-m", "standin", __name__], variables)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._child.stop()

    def run(self, function, *arguments):
        """Return what the function does there. If it raises an error, the test fails."""
        self._child.send({"call": pickle.dumps((function, arguments)).hex()})
        reply = self._child.receive(_PATIENCE_SECONDS)
        if "traceback" in reply:
            pytest.fail(reply["traceback"], pytrace=False)
        return pickle.loads(bytes.fromhex(reply["result"]))


def serve():
    with replying() as reply:
        for line in sys.stdin:
            try:
                function, arguments = pickle.loads(bytes.fromhex(json.loads(line)["call"]))
                reply({"result": pickle.dumps(function(*arguments)).hex()})
            except (Exception, pytest.fail.Exception):
                reply({"traceback": traceback.format_exc()})


if __name__ == "__main__":
    serve()
