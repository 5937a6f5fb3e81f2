"""The entry point of this package's nodes."""

import sys

from chronos_policy_ros.ros.bringup.entry_point import run_node

if __name__ == "__main__":
    run_node(__package__, sys.argv[1:])
