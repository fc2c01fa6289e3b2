"""`python -m jax_cudnn_conv`."""

import signal
import sys

from ._cli import main

if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Ends quietly in a pipe into `head`.
    sys.exit(main())
