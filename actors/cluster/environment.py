"""The environment variables that stop Ray's usage reports, and keep Ray on loopback and out of the user's home."""

import os
import site
import stat
from pathlib import Path

from chairlift.engine.errors import StartError

NO_USAGE_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}

# Despite its name, the variable works on Linux too: Ray takes 127.0.0.1 as the node's address, and binds only there.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def default_state_folder() -> Path:
    """The folder holds downloaded models, so it is in /var/tmp, which is on disk and outlives a reboot."""
    return Path(f"/var/tmp/chairlift-{os.getuid()}")


def joining_environment() -> dict[str, str]:
    """For a process that only connects to a cluster. It keeps the user's HOME, where Ray's auth token is."""
    return os.environ | NO_USAGE_REPORTS


def local_environment(state_folder: Path) -> dict[str, str]:
    """For a Ray node on this machine, and the engines in it. The state folder is their HOME."""
    home = state_folder.absolute()
    prepare_home(home)
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    hugging_face = Path(os.environ.get("HF_HOME") or caches / "huggingface")
    read_from_real_home = {
        "PYTHONUSERBASE": site.getuserbase(),  # Packages from `pip install --user`.
        "HF_TOKEN_PATH": str(hugging_face / "token"),
    }
    return read_from_real_home | os.environ | NO_USAGE_REPORTS | LOOPBACK_ONLY | {"HOME": str(home)}


def prepare_home(home: Path) -> None:
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not is_private(home):
            problem = "it must be a folder of yours that nobody else can write to"
            raise StartError(f"Cannot use {home}: {problem}. Choose another with --state-dir.")
        # Without this file, Ray asks the clouds' metadata services where it runs, even with usage reports off.
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    except OSError as error:
        raise StartError(f"Cannot use {home}: {error.strerror}. Choose another with --state-dir.") from None


def is_private(folder: Path) -> bool:
    """Compiled kernels are loaded from the folder, so no other user may write to it, or own it or its symlink."""
    owners = {folder.lstat().st_uid, folder.stat().st_uid}
    others_can_write = folder.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return owners == {os.getuid()} and not others_can_write
