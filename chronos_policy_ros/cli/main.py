"""The entry point. It handles `stop` before the slow import of the other commands."""

import argparse
import json
import os
import sys
from contextlib import suppress

from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.ros.core.namespaces import prefix_namespace, validate_namespace
from chronos_policy_ros.ros.stop_socket import stop_local_executor


def main() -> None:
    try:
        if "stop" in sys.argv and _try_local_stop(sys.argv[1:]):
            return
    except ChronosError as error:
        sys.exit(str(error))
    from chronos_policy_ros.cli.app import run

    run()


def _try_local_stop(argv: list[str]) -> bool:
    """Return whether `argv` is a plain `stop` that an executor on this host has accepted."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--sandbox", default=os.environ.get("CHRONOS_SANDBOX"))
    parser.add_argument("--namespace", default=os.environ.get("CHRONOS_NAMESPACE", ""))
    parser.add_argument("--json", action="store_true")
    with suppress(argparse.ArgumentError):
        options, remaining = parser.parse_known_args(argv)
        node = prefix_namespace(validate_namespace(options.namespace), "executor")
        if remaining == ["stop"] and (message := stop_local_executor(node, options.sandbox)):
            print(message, file=sys.stderr if options.json else sys.stdout)
            if options.json:
                print(json.dumps({"message": message}))
            return True
    return False
