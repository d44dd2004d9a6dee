"""A name server, an HTTP proxy and a firewall on a test host, which write down each request and refuse it."""

import re
import socketserver
import threading
from contextlib import ExitStack

from support.programs import output_of

_FIREWALL = """
table ip outside {
    set dialled { type ipv4_addr; flags dynamic; }
    chain out {
        type filter hook output priority 0;
        meta l4proto { tcp, udp } ip daddr != { 127.0.0.0/8, 10.77.0.0/24 } add @dialled { ip daddr } drop
    }
}
"""


class _NameServer(socketserver.BaseRequestHandler):
    def handle(self):
        query, listener = self.request
        labels, position = [], 12  # The name follows the header, as labels that each start with their length.
        while query[position]:
            end = position + 1 + query[position]
            labels.append(query[position + 1 : end].decode())
            position = end
        self.server.requests.append(".".join(labels))
        no_such_name = query[:2] + b"\x81\x83" + query[4:]
        listener.sendto(no_such_name, self.client_address)


class _Proxy(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.requests.append(self.rfile.readline().decode().rpartition(" ")[0])
        while self.rfile.readline().strip():
            pass
        self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")


class Outside(ExitStack):
    """What processes on `host` have tried to reach: `look_ups`, `proxied` and `dialled`."""

    def __init__(self, host, folder):
        super().__init__()
        self._host = host
        with host.entered():
            names = self._serve(socketserver.UDPServer(("127.0.0.1", 53), _NameServer))
            proxy = self._serve(socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Proxy))
        self.look_ups, self.proxied = names.requests, proxy.requests
        self.proxy_url = f"http://127.0.0.1:{proxy.server_address[1]}"
        resolver = folder / f"{host.name}.resolv.conf"
        resolver.write_text("nameserver 127.0.0.1\nsearch .\n")
        host.shell(f"mount --bind {resolver} /etc/resolv.conf")
        # Without a route no packet would get as far as the firewall. docker0 is a bridge that leads nowhere.
        host.shell(f"echo '{_FIREWALL}' | nft -f -; ip route add default dev docker0")

    @property
    def dialled(self):
        """The IPv4 addresses beyond the test's hosts to which a TCP or UDP packet was sent."""
        listed = output_of(*self._host.prefix, "nft", "list", "set", "ip", "outside", "dialled")
        return re.findall(r"\d+\.\d+\.\d+\.\d+", listed)

    def _serve(self, server):
        server.requests = []
        self.enter_context(server)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.callback(server.shutdown)
        return server
