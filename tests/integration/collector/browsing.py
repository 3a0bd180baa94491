"""What the tests of the fleet page do in a browser."""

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


def refresh(browser):
    """One round of what the page does every few seconds."""
    browser.execute_async_script("refresh().then(arguments[0])")
