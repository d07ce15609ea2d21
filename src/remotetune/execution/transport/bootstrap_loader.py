"""Puts the caller's copy of remotetune on a host, and starts one of its services.

This file's text is given to `python -c`, so it imports nothing of ours.
"""

import os
import sys


def reply(word: bytes) -> None:
    os.write(1, b"\nremotetune-frame %d\n%b\n" % (len(word), word))


def receive() -> bytes:
    header = sys.stdin.buffer.readline().strip() or sys.stdin.buffer.readline()
    return sys.stdin.buffer.read(int(header.split()[1]) + 1)[:-1]


def main(home: str, runtime: str, service: str) -> None:
    root = os.path.join(home, "runtime", runtime)
    if not os.path.isdir(root):
        import io
        import tempfile
        import zipfile

        reply(b"send")
        os.makedirs(os.path.dirname(root), mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=os.path.dirname(root), prefix=".") as scratch:
            incoming = os.path.join(scratch, "new")
            zipfile.ZipFile(io.BytesIO(receive())).extractall(incoming)
            try:
                os.rename(incoming, root)
            except OSError:
                if not os.path.isdir(root):  # Otherwise another caller was first.
                    raise
    os.utime(root)  # Tells `prune` that it is in use.
    reply(b"ready")
    code = f"import sys; sys.path.insert(0, sys.argv.pop(1)); from {service} import main; main()"
    os.execv(sys.executable, [sys.executable, "-I", "-c", code, root, home])


if __name__ == "__main__":
    main(*sys.argv[1:])
