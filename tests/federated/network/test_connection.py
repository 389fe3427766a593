from pathlib import Path

import pytest

from paddle_trainers.cli.federate import parse
from paddle_trainers.cli.main import main
from paddle_trainers.federated.network.connection import Address, superlink_command, supernode_command
from tests.federated.support import write_config
from tests.runs import free_port


@pytest.mark.parametrize(
    ("text", "own"),
    [("0.0.0.0:80", "127.0.0.1:80"), ("[::]:80", "[::1]:80"), ("server.example:80", "server.example:80")],
)
def test_a_server_reaches_itself_on_the_loopback_if_it_listens_everywhere(text, own):
    assert str(Address.parse("listen", text).from_this_machine()) == own


def test_tls_is_the_default_and_node_keys_turn_authentication_on(settings, tmp_path, capsys):
    pytest.importorskip("flwr")
    config = write_config(settings)
    file = str(tmp_path / "key")
    Path(file).touch()
    listen = [config, "--listen", f"127.0.0.1:{free_port()}"]
    assert main(["federate", *listen]) == 2
    assert "TLS needs tls_certificate" in capsys.readouterr().err
    listen += [
        "--tls_certificate",
        file,
        "--tls_key",
        file,
        "--tls_ca",
        file,
        "--node_keys",
        f"paint={file}",
        f"asker={file}",
    ]
    assert main(["federate", *listen]) == 2
    assert "not so for 'writer'" in capsys.readouterr().err
    command = superlink_command(parse([*listen, f"writer={file}"]))
    assert {"--enable-supernode-auth", "--disable-runtime-dependency-installation"} < set(command)
    assert "--insecure" not in command
    command = supernode_command(
        parse([config, "--connect", "127.0.0.1:1", "--client", "paint", "--node_key", file]).run
    )
    assert command[-2:] == ["--auth-supernode-private-key", file]
    assert "--insecure" not in command
