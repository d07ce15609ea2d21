import socket

import pytest

from remotetune import errors
from remotetune.execution.host.supervisor.allocators import ssh
from remotetune.execution.transport import rpc


@pytest.fixture
def listener(monkeypatch):
    monkeypatch.setenv("SSH_CONNECTION", "127.0.0.1 1 127.0.0.1 22")
    monkeypatch.setattr(ssh.platform, "node", lambda: "127.0.0.1")
    return ssh.Listener()


def test_only_a_host_with_a_key_joins_and_then_the_port_is_closed(listener):
    [address] = listener.addresses
    with (
        socket.create_connection(address),  # Says nothing.
        ssh.connect([address], b"guess"),
        ssh.connect([address], b"second") as second,
        ssh.connect([address], b"first") as first,
    ):
        joined = listener.accept([b"first", b"second"])
        assert [each.getpeername() for each in joined] == [
            first.getsockname(),
            second.getsockname(),
        ]
    with pytest.raises(errors.TargetError, match="Open the firewall"):
        ssh.connect([address], b"first")


@pytest.mark.parametrize("fault", ["altered", "repeated"])
def test_a_message_that_was_tampered_with_is_never_loaded(listener, fault):
    with ssh.connect(listener.addresses, b"key") as near:
        [far] = listener.accept([b"key"])
        sender, receiver = (ssh._Link(end.dup().detach(), b"key") for end in (near, far))
        signed = sender._signature(b"first") + b"first"
        near.sendall(rpc.frame(signed))
        assert receiver.receive() == b"first"
        later = sender._signature(b"second") + b"altered"
        near.sendall(rpc.frame(signed if fault == "repeated" else later))
        with pytest.raises(ConnectionError, match="not signed"):
            receiver.receive()
