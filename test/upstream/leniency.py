import contextlib

findings = []


def towards(name, module):
    return contextlib.nullcontext()
