"""Sending through Apprise. This is the only module that holds the URLs, and none leaves it."""

import asyncio
import contextlib
import logging
import re
import socket
import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from apufleet.errors import InvalidInput
from apufleet.v1.notification_pb2 import ReceiverTest, TestReceiversResponse

if TYPE_CHECKING:
    from apprise import NotifyBase

# Seconds. With Apprise's own 4, a slow receiver would get each message again and again.
_READ_TIMEOUT = 30
# Seconds, within a client's deadline.
_TEST_TIMEOUT = 20
# Seconds, after which a try has failed even if an answer is still trickling in.
_PATIENCE = 90
# Threads for one receiver. One whose try was given up cannot be stopped.
_MOST_THREADS = 4
NO_ANSWER = "it does not answer"
# To try again would repeat the message to the others.
PARTLY = "some of its addresses are not reached"
# Errors that may be about one message, and not about the receiver.
REFUSALS = re.compile(r".* (HTTP status (400|413|422)|SMTP status 55[024])")
# These log URLs, or parts of them, at every level.
_LIBRARIES = ("apprise", "urllib3", "requests", "requests_oauthlib", "oauthlib")
# What Apprise logs of a failure, and our words for it. The first that matches counts.
_ERRORS = (
    (r"^SMTP recipient .* was refused", PARTLY),
    (r"(?s)^Failed to send.*error=(\d{3})", "it answers with HTTP status {}"),
    (r"Connection refused", "the connection is refused"),
    (r"NameResolutionError|Name or service not known|name resolution", "its host is unknown"),
    (r"CERTIFICATE_VERIFY_FAILED", "its certificate is not trusted"),
    (r"SSLError|\[SSL|STARTTLS", "TLS fails"),
    (r"timed out", NO_ANSWER),
    (r"Exception: .*\(([45]\d\d), b", "it answers with SMTP status {}"),
    (r"(?i)connection error", "the connection fails"),
)
_SECOND_URL = re.compile(r"[,\s](?!https?://)\w+://")


class Message(NamedTuple):
    # One of Apprise's types: info, success, warning or failure.
    tone: str
    title: str
    body: str


class _Diagnosis(logging.Handler):
    """Keeps what Apprise logs while a thread sends, since its result is only true or false."""

    def __init__(self) -> None:
        super().__init__()
        self.thread = threading.local()

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(Exception):
            text = record.getMessage()
            # The rest repeats the message itself, which may quote any error of a host's.
            if record.levelno >= logging.WARNING or re.match(r"[\w/ ]*Exception: ", text):
                self.thread.lines.append(text)

    def begin(self) -> None:
        self.thread.lines, self.thread.reached = [], False

    def mark_delivered(self, _address: object, per_message: bool = False) -> None:
        """Take the place of a service's method, which it calls for each address that it reaches."""
        self.thread.reached |= not per_message

    def error(self) -> str:
        if self.thread.reached:
            return PARTLY
        for pattern, words in _ERRORS:
            for line in self.thread.lines:
                if match := re.search(pattern, line):
                    return words.format(*match.groups())
        return "it was not accepted; check the URL"


_DIAGNOSIS = _Diagnosis()


class Receiver:
    def __init__(self, name: str, service: "NotifyBase") -> None:
        # Stands for the URL everywhere else. Even a digest would let a short secret be guessed.
        self.name = name
        self._service = service
        self._threads = threading.Semaphore(_MOST_THREADS)
        if len(service) > 1:
            vars(service)["mark_delivered"] = _DIAGNOSIS.mark_delivered

    def send(self, message: Message) -> asyncio.Future[str]:
        """Begin to send, on a thread that exit does not wait for. The result is an error or ""."""
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[str] = loop.create_future()

        def finish(error: str) -> None:
            if not outcome.done():
                outcome.set_result(error)

        def work() -> None:
            error = self.send_now(message)
            self._threads.release()
            # The loop may have closed.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(finish, error)

        if self._threads.acquire(blocking=False):
            threading.Thread(target=work, name="notify", daemon=True).start()
        loop.call_later(_PATIENCE, finish, NO_ANSWER)
        return outcome

    def send_now(self, message: Message) -> str:
        _DIAGNOSIS.begin()
        try:
            # Told that it is text, Apprise escapes it for a service that takes HTML or Markdown.
            sent = self._service.notify(
                title=message.title, body=message.body, notify_type=message.tone, body_format="text"
            )
        except Exception as error:
            return f"Apprise raised {type(error).__name__}"
        return "" if sent else _DIAGNOSIS.error()


def from_urls(urls: Sequence[str]) -> list[Receiver]:
    """Read the URLs, or raise InvalidInput with the number of a bad one."""
    if not (given := [url.strip() for url in urls]):
        return []
    # Not at the top, since it takes 20 MiB.
    import apprise

    _silence_libraries()
    asset = apprise.AppriseAsset(
        app_id="apufleet",
        app_desc="apufleet",
        app_url="",
        image_url_mask="",
        image_url_logo="",
        interpret_emojis=False,
        # A redirected POST is repeated as a GET, which may succeed without the message.
        http_redirects=False,
    )
    found, services = [], Counter[str]()
    for url in dict.fromkeys(given):
        which = f"--notify: URL number {given.index(url) + 1}"
        if not url:
            raise InvalidInput(f"{which} is empty")
        if _SECOND_URL.search(url):
            raise InvalidInput(f"{which} holds several; give each its own --notify or list item")
        service = None
        with contextlib.suppress(Exception):
            service = apprise.Apprise.instantiate(url, asset=asset)
        if service is None:
            raise InvalidInput(f"{which} is not one that Apprise can use; {_advice(url)}")
        service.socket_read_timeout = max(service.socket_read_timeout, _READ_TIMEOUT)
        if service.overflow_mode == apprise.OverflowMode.UPSTREAM:
            # A message that a service refuses as too long would hold up those behind it.
            service.overflow_mode = apprise.OverflowMode.TRUNCATE
        name = re.sub(r"\W+", "-", str(service.service_name).lower().replace("e-mail", "mail"))
        services[name] += 1
        found.append(Receiver(name if services[name] == 1 else f"{name}-{services[name]}", service))
    return found


async def send_tests(receivers: Sequence[Receiver]) -> TestReceiversResponse:
    """Send a test message to each, all at once and ahead of any that wait."""
    body = f"Notifications from apufleet on {socket.gethostname()} reach you here."
    sending = [each.send(Message("info", "A test from apufleet", body)) for each in receivers]
    await asyncio.wait(sending, timeout=_TEST_TIMEOUT)
    errors = [each.result() if each.done() else NO_ANSWER for each in sending]
    return TestReceiversResponse(
        tests=[
            ReceiverTest(receiver=each.name, delivered=not error, error=error)
            for each, error in zip(receivers, errors, strict=True)
        ]
    )


def _advice(url: str) -> str:
    if url.lower().startswith(("http://", "https://")):
        return "for a webhook, write json:// or jsons://, and for ntfy, ntfy:// or ntfys://"
    return "docs/guides/being-told.md shows the forms"


def _silence_libraries() -> None:
    for name in _LIBRARIES:
        logger = logging.getLogger(name)
        logger.propagate, logger.handlers = False, [logging.NullHandler()]
    logging.getLogger("apprise").addHandler(_DIAGNOSIS)
    logging.getLogger("apprise").setLevel(logging.DEBUG)
    # It names the host of a URL with verify=no, at each message.
    warnings.filterwarnings("ignore", module="urllib3")
