"""Call `MODULE:FUNCTION ARGUMENTS...` in an interpreter where this package is not installed.

The package's parent directory is not added to `sys.path`: it holds other packages, which were
built for another Python version.
"""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from pkgutil import resolve_name


def main(function: str, *arguments: str) -> None:
    script_directory = Path(__file__).resolve().parent
    sys.path = [entry for entry in sys.path if Path(entry) != script_directory]
    package_directory = script_directory.parents[2]
    spec = spec_from_file_location(package_directory.name, package_directory / "__init__.py")
    assert spec is not None
    sys.modules[spec.name] = module_from_spec(spec)
    resolve_name(function)(*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
