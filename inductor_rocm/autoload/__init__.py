"""What `import torch` runs in every environment that has this package. It must never raise."""

import os


def run() -> None:
    if not os.environ.get("INDUCTOR_ROCM_ENABLE"):
        return
    try:
        from inductor_rocm.switch.control import follow_environment

        follow_environment()
    except Exception as error:
        import logging

        logging.getLogger(__name__).error(
            "INDUCTOR_ROCM_ENABLE has no effect, since inductor_rocm failed to load: %r. "
            "Install it again.",
            error,
        )
