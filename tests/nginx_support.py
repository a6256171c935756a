"""A real nginx on loopback, with the blocks that the guides give."""

import contextlib
import shutil
import subprocess

import pytest

from support import eventually, free_port


def free_address():
    return f"127.0.0.1:{free_port()}"


@contextlib.contextmanager
def nginx(folder, config, address):
    """`config` is a whole file or one `server` block. It listens on `address` in place of 443.

    Its certificate is server.pem in `folder`, and what it buffers on disk goes to `folder`/temp.
    """
    if not shutil.which("nginx"):
        pytest.skip("needs nginx")
    if "http {" not in config:
        config = f"events {{}} http {{ {config} }}"
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    paths = "".join(f"{kind}_temp_path temp;" for kind in kinds)
    config = config.replace("http {", f"http {{ access_log off; {paths}")
    config = config.replace("/etc/fcil", str(folder)).replace("listen 443", f"listen {address}")
    (folder / "nginx.pid").unlink(missing_ok=True)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid nginx.pid; error_log log warn; {config}"
    )
    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "log"]) as process:
        try:
            eventually((folder / "nginx.pid").exists)
            yield
        finally:
            process.terminate()
