"""Checks for the C build tools with which Triton compiles its kernel launcher on the first start."""

import os
import shutil
import sysconfig
from pathlib import Path


def missing_build_tools() -> str | None:
    """A message for the user that says what to install, or None if nothing is missing."""
    missing = []
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]  # Triton tries these compilers.
    if not any(map(shutil.which, compilers)):
        missing.append(f"a C compiler ({' or '.join(compilers)})")
    if not (python_headers() / "Python.h").exists():
        missing.append(f"Python's headers ({python_headers() / 'Python.h'})")
    if not missing:
        return None
    advice = f"On Debian or Ubuntu: apt-get install gcc python{sysconfig.get_python_version()}-dev"
    return f"The GPU kernels need {' and '.join(missing)}, which this machine lacks. {advice}"


def python_headers() -> Path:
    """The folder in which Triton looks for Python.h. Like Triton, this skips Debian's install paths in /usr/local."""
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    return Path(sysconfig.get_path("include", scheme))
