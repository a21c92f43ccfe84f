"""The stand-in hipRTC's compiler, which is our clang. It reads source, and writes code or a log."""

import sys
import tempfile
from pathlib import Path

from inductor_rocm.errors import BuildFailed
from inductor_rocm.runtime.hip.clang import find_clang
from standin.code_objects import remember


def main(arch):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.hip")
        path.write_bytes(sys.stdin.buffer.read())
        try:
            binary = find_clang().compile(path, arch)
        except BuildFailed as error:
            print(error)
            return 1
    remember(binary.code, binary.assembly)
    sys.stdout.buffer.write(binary.code)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
