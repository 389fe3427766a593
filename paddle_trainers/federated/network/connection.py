"""The network settings: addresses and TLS, as checks and as the flags of Flower's services."""

import socket
from pathlib import Path
from typing import NamedTuple

from paddle_trainers.config.federated import RunSettings
from paddle_trainers.errors import UserError
from paddle_trainers.federated.federation import Federation

_TLS_KEYS = ("tls_ca", "tls_certificate", "tls_key", "node_keys", "node_key")
_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, key: str, text: str | None) -> "Address":
        host, _, port = str(text).rpartition(":")
        if "@" in str(text):
            raise UserError(f"{key} must be HOST:PORT, with no user or password. node_key authenticates a client.")
        if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 2**16:
            raise UserError(f"{key} must be HOST:PORT, such as 127.0.0.1:8000, not {text!r}.")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        is_ipv6 = ":" in self.host
        return f"[{self.host}]:{self.port}" if is_ipv6 else f"{self.host}:{self.port}"

    def from_this_machine(self) -> "Address":
        """Where this machine reaches a service of its own that listens at this address."""
        return Address(_LOOPBACK_FOR_WILDCARD.get(self.host, self.host), self.port)

    def is_listening(self) -> bool:
        try:
            socket.create_connection(self, timeout=5).close()
        except OSError:
            return False
        return True


def tls_file(key: str, path: str | None) -> str:
    """The absolute path of the file that a key names."""
    if not path:
        raise UserError(f"TLS needs {key}. Set it, or set insecure to go without TLS on a network that you trust.")
    file = Path(path).expanduser()
    if not file.is_file():
        raise UserError(f"{key} is {path}, and there is no such file. Check the path.")
    return str(file.resolve())


def check_tls_keys(run: RunSettings) -> None:
    given = [key for key in _TLS_KEYS if getattr(run, key)]
    if run.insecure and given:
        raise UserError(f"{given[0]} needs TLS, and insecure turns that off. Remove one.")


def own_hosts(run: RunSettings) -> list[str]:
    """Where Flower's processes on this machine reach each other, which no proxy could do for them."""
    return [*_LOOPBACK, Address.parse("listen", run.listen).host] if run.listen else list(_LOOPBACK)


def superlink_command(federation: Federation) -> list[str]:
    run = federation.run
    host, port = Address.parse("listen", run.listen)
    command = ["flower-superlink", "--host", host, "--port", str(port), "--disable-runtime-dependency-installation"]
    if run.insecure:
        return [*command, "--insecure"]
    command += ["--ssl-certfile", tls_file("tls_certificate", run.tls_certificate)]
    command += ["--ssl-keyfile", tls_file("tls_key", run.tls_key)]
    command += ["--ssl-ca-certfile", tls_file("tls_ca", run.tls_ca)]
    if run.node_keys is None:
        return command
    mismatched = run.node_keys.keys() ^ federation.clients.keys()
    if mismatched:
        raise UserError(f"node_keys needs a key for each client and no other, which is not so for {min(mismatched)!r}.")
    for name, path in run.node_keys.items():
        tls_file(f"node_keys of {name}", path)
    return [*command, "--enable-supernode-auth"]


def supernode_command(run: RunSettings) -> list[str]:
    """Beside its connection to the server, a SuperNode listens for its own app on a free port of the loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    command = ["flower-supernode", "--superlink", str(run.connect), "--host", "127.0.0.1", "--port", str(free_port)]
    if run.insecure:
        return [*command, "--insecure"]
    if run.tls_ca:
        command += ["--root-certificates", tls_file("tls_ca", run.tls_ca)]
    if run.node_key:
        command += ["--auth-supernode-private-key", tls_file("node_key", run.node_key)]
    return command
