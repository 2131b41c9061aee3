"""A tiny data set in CIFAR10's real format, and a server for it on loopback."""

import contextlib
import http.server
import io
import struct
import tarfile
import threading
import time

IMAGES_A_BATCH = 20


def batch(number):
    """As Python 2 pickled the real ones: 8-bit strings, and numpy's array under its old module name."""

    def text(raw):
        return b"T" + struct.pack("<i", len(raw)) + raw

    labels = [(number + image) % 10 for image in range(IMAGES_A_BATCH)]
    pixels = b"".join(bytes([label * 20 + channel]) * 1024 for label in labels for channel in range(3))
    dtype = (
        b"cnumpy\ndtype\n"
        + text(b"u1")
        + b"K\0K\1\x87R(K\3"
        + text(b"|")
        + b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
    )
    shape = b"M" + struct.pack("<H", IMAGES_A_BATCH) + b"M\0\x0c\x86"
    empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + text(b"b") + b"\x87R"
    array = empty + b"(K\1" + shape + dtype + b"\x89" + text(pixels) + b"tb"
    label_list = b"](" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
    return b"\x80\2}(" + text(b"data") + array + text(b"labels") + label_list + b"u."


def archive(**replaced):
    files = {f"data_batch_{number}": batch(number) for number in range(1, 6)} | {"test_batch": batch(0)} | replaced
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()


@contextlib.contextmanager
def served(body, manner="whole"):
    """Yields the URL, and a list that grows by one with each request."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(503 if manner == "unavailable" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if manner == "whole" else body[:100])
            time.sleep(4 if manner == "stalls" else 0)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/cifar-10-python.tar.gz", requests
        finally:
            server.shutdown()
