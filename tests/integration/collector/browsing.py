"""What the tests of the fleet page do in a browser."""

import json
import threading
from contextlib import contextmanager

import websocket
from selenium.webdriver.common.by import By

from tests.support.waiting import wait_for


def texts(browser, selector):
    found = "return [...document.querySelectorAll(arguments[0])].map(each => each.innerText.trim())"
    return browser.execute_script(found, selector)


def follow(browser, selector, by=By.CSS_SELECTOR):
    browser.execute_script("window.left = true")
    browser.find_element(by, selector).click()
    ready = "return !window.left && document.readyState == 'complete'"
    wait_for(lambda: browser.execute_script(ready), "the next page")


@contextmanager
def typing(browser, password):
    """Answer the browser's password dialog, which must come up just once. WebDriver cannot."""
    address = browser.capabilities["goog:chromeOptions"]["debuggerAddress"]
    tab = f"ws://{address}/devtools/page/{browser.current_window_handle}"
    link = websocket.create_connection(tab, suppress_origin=True, http_no_proxy=["*"])
    dialogs = []

    def send(method, number=0, **params):
        link.send(json.dumps({"id": number, "method": f"Fetch.{method}", "params": params}))

    def answer():
        while (message := json.loads(link.recv())).get("id") != 1:
            request = message.get("params", {}).get("requestId")
            if message.get("method") == "Fetch.requestPaused":
                send("continueRequest", requestId=request)
            elif message.get("method") == "Fetch.authRequired":
                response = "CancelAuth" if dialogs else "ProvideCredentials"
                typed = {"response": response, "username": "anyone", "password": password}
                dialogs.append(request)
                send("continueWithAuth", requestId=request, authChallengeResponse=typed)

    send("enable", handleAuthRequests=True)
    link.recv()
    (thread := threading.Thread(target=answer, daemon=True)).start()
    try:
        yield
    finally:
        send("disable", 1)
        thread.join()
        link.close()
    assert len(dialogs) == 1


def refresh(browser):
    """One round of what the page does every few seconds."""
    browser.execute_async_script("refresh().then(arguments[0])")
