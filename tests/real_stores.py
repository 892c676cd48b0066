"""MinIO and Azurite on loopback ports, with made-up credentials."""

import base64
import datetime
import ipaddress
import os
import socket
import ssl
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.error import HTTPError
from urllib.request import urlopen


@contextmanager
def running(command, folder, **settings):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(part).format(port=port) for part in command]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, env=os.environ | settings, **quiet) as server:
        try:
            for _ in range(1200):
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                assert server.poll() is None, f"{command[0]} did not start"
                time.sleep(0.1)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


def _await_health(url, certificate):
    """MinIO listens before it is ready, and answers 503 until then."""
    context = ssl.create_default_context(cafile=certificate if certificate.exists() else None)
    for _ in range(1200):
        with suppress(HTTPError), urlopen(url, timeout=60, context=context):
            return
        time.sleep(0.1)
    raise TimeoutError("MinIO did not get ready")


@contextmanager
def minio(extras, folder):
    """Yields a function from a secret to storage options. It uses TLS if `folder` has certs."""
    command = [extras / "minio/bin/minio", "server", "data", "--quiet", "--certs-dir", "certs"]
    settings = {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": "the-right-one"}
    settings |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    scheme = "https" if (folder / "certs/public.crt").exists() else "http"
    with running([*command, "--address", "127.0.0.1:{port}"], folder, **settings) as host:
        _await_health(f"{scheme}://{host}/minio/health/cluster", folder / "certs/public.crt")
        yield lambda secret="the-right-one": {
            "key": "tester",
            "secret": secret,
            "endpoint_url": f"{scheme}://{host}",
        }


@contextmanager
def azurite(extras, folder):
    def key(secret):
        return base64.b64encode(secret.encode()).decode()

    command = [extras / "azurite/node_modules/.bin/azurite-blob", "--blobHost", "127.0.0.1"]
    command += ["--blobPort", "{port}", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    with running(command, folder, AZURITE_ACCOUNTS=f"tester:{key('the-right-one')}") as host:
        yield lambda secret="the-right-one": {
            "connection_string": "DefaultEndpointsProtocol=http;AccountName=tester;"
            f"AccountKey={key(secret)};BlobEndpoint=http://{host}/tester;"
        }


def write_certificate(folder):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tests")])
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    day = datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(hosts, False).sign(key, hashes.SHA256())
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    folder.mkdir()
    (folder / "private.key").write_bytes(key.private_bytes(pem, form, serialization.NoEncryption()))
    (folder / "public.crt").write_bytes(certificate.public_bytes(pem))
    return str(folder / "public.crt")
