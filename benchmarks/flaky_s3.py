"""`python -m benchmarks.flaky_s3 HOST PORT N`: a local S3 server that fails one request in N, and prints each."""

import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import run_simple

FAULTS = (("500 Internal Server Error", "InternalError"), ("503 Slow Down", "SlowDown"))


def main() -> None:
    host, port, one_in = sys.argv[1], *map(int, sys.argv[2:])
    storage, rng = DomainDispatcherApplication(create_backend_app), random.Random(0)

    def application(request: dict[str, Any], respond: Callable[..., Any]) -> Iterable[bytes]:
        if not one_in or rng.randrange(one_in):
            return storage(request, respond)
        status, code = rng.choice(FAULTS)
        print("Failing", code, flush=True)
        respond(status, [("Content-Type", "application/xml")])
        return [f"<Error><Code>{code}</Code></Error>".encode()]

    run_simple(host, port, application, threaded=True)


if __name__ == "__main__":
    main()
