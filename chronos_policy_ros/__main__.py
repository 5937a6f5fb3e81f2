"""`python -m chronos_policy_ros` is the `chronos` command."""

from chronos_policy_ros.cli.main import main

if __name__ == "__main__":
    main()
