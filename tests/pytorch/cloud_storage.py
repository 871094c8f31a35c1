"""Cloud Storage as gcsfs's default class meets it: one TLS port on loopback, with both the JSON API and gRPC behind it.

As a program, it serves a folder as gs://bucket/data and s3://bucket/data, and prints the variables that lead there.
"""

import json
import socket
import ssl
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from select import select

import grpc
import trustme
from google.cloud.storage_control_v2 import StorageLayout

from tests.servers import Bucket, RepeatingS3, serving


def control_plane():
    """Says that each bucket is a regional one, and prints a line when it is asked."""

    def layout(request, context):
        print("asked over gRPC", flush=True)
        return StorageLayout.serialize(StorageLayout(location_type="region"))

    methods = {"GetStorageLayout": grpc.unary_unary_rpc_method_handler(layout)}
    handler = grpc.method_handlers_generic_handler("google.storage.control.v2.StorageControl", methods)
    server = grpc.server(ThreadPoolExecutor(2), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    return server, port


def relay(client, context, ports):
    """Only gRPC's clients offer HTTP/2."""
    with suppress(OSError), context.wrap_socket(client, server_side=True) as secure:
        behind = socket.create_connection(("127.0.0.1", ports[secure.selected_alpn_protocol() == "h2"]))
        with behind:
            while True:
                for ready in [secure] if secure.pending() else select([secure, behind], [], [])[0]:
                    if not (data := ready.recv(1 << 16)):
                        return
                    (behind if ready is secure else secure).sendall(data)


def main(folder, certificate):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.cert_pem.write_to_path(certificate)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    context.set_alpn_protocols(["h2", "http/1.1"])
    bucket, s3 = Bucket(), RepeatingS3()
    bucket.upload(folder, "data"), s3.upload(folder, "data")
    _server, grpc_port = control_plane()
    with serving(bucket) as url, serving(s3) as s3_url, socket.create_server(("127.0.0.1", 0)) as front:
        address = f"https://127.0.0.1:{front.getsockname()[1]}"
        variables = dict.fromkeys(("STORAGE_EMULATOR_HOST", "CLOUD_STORAGE_EMULATOR_ENDPOINT"), address)
        variables |= dict.fromkeys(("SSL_CERT_FILE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"), certificate)
        print(json.dumps(variables | {"AWS_ENDPOINT_URL": s3_url}), flush=True)
        ports = int(url.rpartition(":")[2]), grpc_port
        while True:
            threading.Thread(target=relay, args=(front.accept()[0], context, ports), daemon=True).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
