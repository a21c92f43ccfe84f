"""`python -m inductor_rocm` is the `inductor-rocm` command."""

import sys

from inductor_rocm.cli import main

sys.exit(main())
