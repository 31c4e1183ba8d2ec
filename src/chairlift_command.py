"""The entry point of the `chairlift` command. It is outside the package, so that it runs before the slow imports."""

import signal
import sys


def main() -> None:
    if sys.argv[1:2] == ["serve"]:
        # SIGHUP asks a server to reload. It stays pending until the frontend has a handler, and unblocks it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    from chairlift.bin.main import main as run_command

    run_command()


if __name__ == "__main__":
    main()
