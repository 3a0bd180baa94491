"""What each service is sent, and that no URL comes back out."""

import asyncio
import html
import json
import logging
import re

import pytest
import requests

from apufleet.errors import InvalidInput
from apufleet_collector.notify import receivers as sending
from apufleet_collector.notify.plain_text import name, plain
from apufleet_collector.notify.receivers import Message, from_urls
from tests.support.health_model import Host, result
from tests.support.receivers import SECRET, MailServer
from tests.unit.collector.test_notifications import SUM, Reader, sqlite_only

NASTY = (
    "@everyone <!channel> <@U1> **a** __b__ _c_ ~~d~~ ||e|| `f` [g](https://evil.example) "
    "<b>h</b> www.evil.com /stop #i :x: &commat; \r\nBcc: x \u202e =?utf-8?q?j?="
)
MARKUP = r"[@<*~|`\[#\u202e]|\b_|://evil|evil\.|\s/stop|=\?|:x:"
TEST = Message("info", "title", "body")


@pytest.fixture
def message(store):
    """Of a host that has put markup into its name, its kernel's version and an error."""
    reader, host = Reader(store), Host(store, "a_b._c_")
    host.run()
    host.connect({"kernel": NASTY})
    host.end(host.start("numerics"), result(SUM, "fail", message=NASTY.replace("\r\n", "\r")))
    [title] = reader.after()
    return Message(reader.tone, title, reader.body)


def assert_is_text(text, message):
    assert not re.search(MARKUP, text)
    for line in message.body.splitlines():
        assert line in text
    assert ("everyone" in text, "Bcc" in text) == (True, True)
    assert not re.search(r"^Bcc", text, re.MULTILINE)


@sqlite_only
def test_hosts_text_stays_text_in_every_service(message, listen, monkeypatch):
    hook, mail = listen(), listen(MailServer)
    for receiver in from_urls([hook.url, hook.ntfy, mail.url]):
        assert receiver.send_now(message) == ""
    for payload in hook.got:
        assert_is_text(f"{payload['title']}\n{payload['message']}", message)
    assert (hook.got[0]["type"], hook.got[1]["topic"]) == ("failure", SECRET)
    [letter] = mail.got
    assert (letter["Subject"], letter["Bcc"]) == (message.title, None)
    assert letter.get_content_type() == "text/plain"
    assert_is_text(letter.get_content(), message)

    sent = []

    def keep(_adapter, request, **_):
        sent.append(json.loads(request.body))
        response = requests.Response()
        response.status_code, response._content, response.request = 200, b"ok", request
        return response

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", keep)
    chats = from_urls(
        [
            "https://hooks.slack.com/services/T000/B000/XXXX",
            f"https://discord.com/api/webhooks/{'1' * 18}/{'a' * 64}",
            "tgram://123456789:abcdefg_hijklmnop/12345",
        ]
    )
    assert [(each.name, each.send_now(message)) for each in chats] == [
        (each, "") for each in ("slack", "discord", "telegram")
    ]
    slack, discord, telegram = sent
    assert slack["mrkdwn"] is False
    assert not re.search("[<>]|&(?!amp;|gt;)", slack["attachments"][0]["text"])
    assert_is_text(html.unescape(slack["attachments"][0]["text"]), message)
    assert_is_text(discord["content"], message)
    assert re.findall("<.*?>", telegram["text"]) == ["<b>", "</b>"]
    assert_is_text(html.unescape(re.sub("</?b>", "", telegram["text"])), message)


@pytest.mark.parametrize(
    "text",
    [
        "numerics/layer_norm/bf16 on gpu:0: std::vector::at failed at 03:00:01",
        "kernel 6.17.4-200.fc43.x86_64 -> 6.18.1, llama.cpp b7327 -> b9222",
        "torch 2.9.0+rocm6.4 -> 2.10.0.dev20260101 (HSA_ENABLE_SDMA=0), 1.5e-03 TFLOP/s",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert plain(text, 200) == text
    assert name("halo_1.example.org") == "halo_1.example.org"
    assert len(plain("e" + "\u0301" * 5000, 200)) <= 200


def test_errors_say_why_and_no_log_has_a_url(listen, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    hook, mail, closed = listen(), listen(MailServer), listen()
    hook.status, mail.refused = 403, SECRET.encode()
    closed.shutdown()
    closed.socket.close()
    urls = [hook.url, hook.ntfy, mail.url, closed.url, hook.url.replace("json:", "jsons:")]
    receivers = from_urls([*urls, hook.url])
    assert {each.name: each.send_now(TEST) for each in receivers} == {
        "json": "it answers with HTTP status 403",
        "ntfy": "it answers with HTTP status 403",
        "mail": "it answers with SMTP status 550",
        "json-2": "the connection is refused",
        "json-3": "TLS fails",
    }
    assert SECRET not in caplog.text + "".join(capfd.readouterr())


@pytest.mark.parametrize("field", ["to", "cc"])
def test_a_message_that_one_address_takes_is_not_to_be_sent_again(listen, field):
    mail = listen(MailServer)
    mail.refused = b"gone@"
    url = mail.url + {"to": ",", "cc": "&cc="}[field] + "gone@example.org"
    assert (from_urls([url])[0].send_now(TEST), len(mail.got)) == (sending.PARTLY, 1)


def test_a_try_that_never_ends_has_failed(listen, monkeypatch):
    hook = listen()
    hook.answering.clear()
    monkeypatch.setattr(sending, "_PATIENCE", 0)
    response = asyncio.run(sending.send_tests(from_urls([hook.url])))
    assert [each.error for each in response.tests] == [sending.NO_ANSWER]


@pytest.mark.parametrize(
    "url",
    [
        "",
        SECRET,
        f"{SECRET}://x",
        f"slack://{SECRET}",
        f"tgram://{SECRET}",
        f"https://127.0.0.1/{SECRET}",
        f"json://127.0.0.1/{SECRET}?method={SECRET}",
        f"json://127.0.0.1/a,json://127.0.0.1/{SECRET}",
    ],
)
def test_a_bad_url_is_named_by_its_number(url, caplog):
    with pytest.raises(InvalidInput, match="URL number 2") as refusal:
        from_urls(["json://127.0.0.1/good", url])
    assert SECRET not in f"{refusal.value}{refusal.value.__context__}{caplog.text}"


def test_a_redirect_is_no_delivery(listen):
    hook = listen()
    hook.status = 301
    said = [each.send_now(TEST) for each in from_urls([hook.url, hook.ntfy])]
    assert said == ["it answers with HTTP status 301"] * 2
