"""A certificate for 127.0.0.1 that signs itself."""

import shutil
import subprocess

import pytest


def save_certificate(folder, name="server"):
    """Returns the paths of the certificate and its key."""
    if not shutil.which("openssl"):
        pytest.skip("Needs openssl.")
    certificate, key = str(folder / f"{name}.pem"), str(folder / f"{name}.key")
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key
