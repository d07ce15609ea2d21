"""The hosts' only way out: a proxy for HTTPS, so that they can fetch packages and models."""

import os
import re
from urllib.parse import urlsplit

from tests.programs import QUICK_XLA

from .services import Service

PORT = 8888
# HF_HUB_CACHE names a folder of the caller's, which no host has.
INHERITED = (
    r"SSL_CERT_.*|.*_CA_BUNDLE|PIP_(CERT|INDEX_URL|FIND_LINKS)|HF_(ENDPOINT|HUB_(?!CACHE).*)"
)


def start(cleanup, root, network):
    """Returns the variables with which a host downloads as the machine does."""
    # ConnectPort leaves plain HTTP open. The filter refuses it: only CONNECT's URL has no slash.
    (root / "proxy.filter").write_text("^[^/]*:443$\n")
    config = f"""\
Listen {network.machine}
Port {PORT}
Allow {network.subnet}
MaxClients 256
Timeout 600
LogLevel Info
ConnectPort 443
Filter "{root}/proxy.filter"
FilterURLs Yes
FilterDefaultDeny Yes
"""
    if upstream := os.environ.get("HTTPS_PROXY") or os.environ.get("https_proxy"):
        config += f"Upstream http {urlsplit(upstream).netloc or upstream}\n"
    (root / "proxy.conf").write_text(config)
    proxy = Service.start(cleanup, root / "proxy.log", "tinyproxy", "-d", "-c", root / "proxy.conf")
    proxy.wait_for_line("Accepting connections")

    direct = ["localhost", "127.0.0.1", *network.addresses, *network.addresses.values()]
    return {
        **{name: value for name, value in os.environ.items() if re.fullmatch(INHERITED, name)},
        "HTTPS_PROXY": f"http://{network.machine}:{PORT}",
        "NO_PROXY": ",".join(direct),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "UV_PYTHON_DOWNLOADS": "never",
        # Each host would spend a minute on torch and JAX, for the few modules that a test imports.
        "UV_COMPILE_BYTECODE": "0",
        "XDG_TESTS_COLLECT_RARELY": "1",
        "NO_GCE_CHECK": "true",
        "TPU_SKIP_MDS_QUERY": "1",
        "XLA_FLAGS": QUICK_XLA,
    }
