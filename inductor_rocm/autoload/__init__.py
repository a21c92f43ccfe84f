"""What `import torch` runs in every environment that has this package. It must never raise.

So it is installed under a name of its own, `_inductor_rocm_autoload`. Were it inside the package, a
script or a folder called `inductor_rocm` would hide it, and `import torch` would fail.
"""

import os


def run() -> None:
    if not os.environ.get("INDUCTOR_ROCM_ENABLE"):
        return
    try:
        from inductor_rocm.switch.control import follow_environment

        follow_environment()
    except Exception as error:
        import logging

        logging.getLogger("inductor_rocm").error(
            "INDUCTOR_ROCM_ENABLE has no effect, since inductor_rocm failed to load: %r. "
            "Install it again, and give no file of yours that name.",
            error,
        )
