"""With this folder on PYTHONPATH, every Python process notes each host that it looks up or connects to.

A line of the file $NETWORK_AUDIT is the process's program and the host. Ray's usage reports and its probes of cloud
metadata services are made from Python, so they would show there.
"""

import os
import sys

LOOK_UPS = ("socket.getaddrinfo", "socket.gethostbyname")
CONNECTIONS = ("socket.connect", "socket.sendto")
AUDIT_FILE = os.open(os.environ["NETWORK_AUDIT"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def note(host):
    program = next((word for word in sys.orig_argv if word.endswith(".py")), sys.orig_argv[-1])
    os.write(AUDIT_FILE, f"{program.rpartition('/')[2]} {host}\n".encode())


def audit(event, arguments):
    if event in LOOK_UPS and arguments[0]:
        note(arguments[0])
    elif event in CONNECTIONS and isinstance(arguments[1], tuple):  # A Unix socket's address is a string.
        note(arguments[1][0])


note("localhost")  # Shows that this process is watched.
sys.addaudithook(audit)
