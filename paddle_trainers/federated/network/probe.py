"""Asks a SuperLink whether it is there, by the way that Flower's own requests take, which may be through a proxy."""

import logging
import ssl
import time
from email.utils import parsedate_to_datetime

import httpx

from paddle_trainers.config.federated import RunSettings
from paddle_trainers.console import printable
from paddle_trainers.errors import UserError
from paddle_trainers.federated.network.connection import Address, own_hosts, tls_file
from paddle_trainers.redaction import redact

_TIMEOUT = httpx.Timeout(60, connect=10)
# A SuperLink refuses the requests of a node whose clock is further from its own, in seconds.
_MOST_AHEAD = 5
_MOST_BEHIND = 305
_DATE_LAG = 2  # the Date header is rounded down, and renewed once a second

logging.getLogger("httpx").setLevel(logging.WARNING)  # or it narrates each request


def is_up(run: RunSettings, server: Address) -> bool:
    try:
        _ask(run, server)
    except httpx.HTTPError:
        return False
    return True


def why_unreachable(run: RunSettings, server: Address) -> str | None:
    """None if the server answers. A fault that waiting does not mend is raised, since Flower would only try again."""
    asked_at = time.time()
    try:
        response = _ask(run, server)
    except (httpx.HTTPError, ssl.SSLError) as error:
        reason = printable(redact(str(error).partition("\n")[0] or type(error).__name__))
        if _is_from_tls(error):
            raise UserError(
                f"No trusted TLS connection to {server.host} can be made ({reason}). Check tls_ca, that the server's "
                "certificate names this address, and that insecure is the same on both sides."
            ) from None
        return reason
    if "date" in response.headers:
        _check_clock(server, parsedate_to_datetime(response.headers["date"]).timestamp(), asked_at)
    return None


def _ask(run: RunSettings, server: Address) -> httpx.Response:
    url = f"{'http' if run.insecure else 'https'}://{server}/health"
    trusted = ssl.create_default_context(cafile=tls_file("tls_ca", run.tls_ca)) if run.tls_ca else True
    may_use_proxy = server.host not in own_hosts(run)
    return httpx.get(url, verify=trusted, trust_env=may_use_proxy, timeout=_TIMEOUT).raise_for_status()


def _is_from_tls(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, ssl.SSLError) or _is_from_tls(error.__context__))


def _check_clock(server: Address, server_time: float, asked_at: float) -> None:
    ahead = asked_at - server_time
    behind = server_time - time.time()
    if ahead > _MOST_AHEAD + _DATE_LAG or behind > _MOST_BEHIND:
        gap = f"{ahead:.0f} s ahead of" if ahead > 0 else f"{behind:.0f} s behind"
        raise UserError(
            f"This machine's clock is {gap} that of the server at {server}. Flower refuses a node that is over "
            f"{_MOST_AHEAD} s ahead or {_MOST_BEHIND} s behind. Set both clocks right, as with NTP."
        )
