"""Running programs as a user would."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
BIN = Path(sys.executable).parent


def pointing_at(cluster, **more):
    return {**os.environ, "GPUMUSTER_URL": cluster.url, "GPUMUSTER_TOKEN": cluster.token, **more}


def output_of(*command, timeout=200, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def script(folder, source, name="main.py"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def start_python(path, *arguments, **options):
    return subprocess.Popen([sys.executable, "-u", path, *arguments], stdout=subprocess.PIPE, text=True, **options)


def new_certificate(folder):
    """The paths of a self-signed certificate for 127.0.0.1, and of its key."""
    cert, key = folder / "cert.pem", folder / "key.pem"
    names = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    output_of("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-out", cert, "-keyout", key, *names)
    return cert, key
