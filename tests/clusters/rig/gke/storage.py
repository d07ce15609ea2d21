"""Usage: storage FOLDER BUCKET... Serves gcp-storage-emulator, and Google's tokens beside it."""

import functools
import io
import json
import logging
import re
import sys
import threading
from http.server import ThreadingHTTPServer

from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

from .layout import STORAGE_PORT


class ForgetfulStorage(Storage):
    """Objects go to disk, where the search for secrets finds them, deleted ones too."""

    def _write_config_to_file(self):
        """Rewriting the whole index for each object would take most of the suite's time."""


class Handler(RequestHandler):
    one_at_a_time = threading.Lock()

    def handle_one_request(self):
        self.rfile.peek(1)  # A client that was killed before it spoke blocks nobody.
        with self.one_at_a_time:
            super().handle_one_request()

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.rfile = io.BytesIO(body)
        if self.path == "/token":
            self.answer(200, {"access_token": "rig", "expires_in": 3600})
        elif self.is_raced(body):
            self.answer(412, {"error": {"message": "The precondition does not hold."}})
        else:
            super().do_POST()

    def is_raced(self, body):
        """The emulator passes over preconditions."""
        if not (asked := re.search(r"/b/(.+)/o\?.*ifGenerationMatch=(\d+)", self.path)):
            return False
        name = re.search(rb'"name": "(.+?)"', body)[1].decode()
        return self.storage.objects[asked[1]].get(name, {}).get("generation", "0") != asked[2]

    def answer(self, status, fields):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(fields).encode())


def server_on(address, folder, buckets):
    storage = ForgetfulStorage(data_dir=str(folder))
    for name in buckets:
        storage.create_bucket(name, {"name": name, "kind": "storage#bucket"})
    ThreadingHTTPServer.request_queue_size = 256
    return ThreadingHTTPServer(address, functools.partial(Handler, storage))


if __name__ == "__main__":
    logging.disable(logging.ERROR)  # It logs each object that is not found.
    server = server_on(("0.0.0.0", STORAGE_PORT), sys.argv[1], sys.argv[2:])
    print("Ready")
    server.serve_forever()
