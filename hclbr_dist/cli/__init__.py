"""The `hclbr` command, and the jobs that share its arguments."""

import signal
import sys
from collections.abc import Sequence

from hclbr_common.errors import Diverged, InputError
from hclbr_dist.cli import commands
from hclbr_dist.cli.arguments import parse
from hclbr_dist.cluster.isolation import claim_process

MISTAKE, FAILURE, INTERRUPTED = 2, 1, 130


def main(argv: Sequence[str] | None = None, as_job: bool = False) -> int:
    """A job does its work on Ray, even where the command would not."""
    # `ray job stop` sends this. Unwinding releases the lock and stops a private Ray.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        arguments.as_job = as_job
        if argv is None or as_job:
            claim_process()
        return getattr(commands, arguments.command)(arguments) or 0
    except (InputError, Diverged, OSError) as error:
        print(f"hclbr: {error}", file=sys.stderr)
        return MISTAKE if isinstance(error, InputError) else FAILURE
    except KeyboardInterrupt:
        print("hclbr: stopped. Run the same command again to go on.", file=sys.stderr)
        return INTERRUPTED
