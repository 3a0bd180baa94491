// Replaces the page's content now and then, without disturbing someone who is using it.
"use strict";

const NO_ANSWER = "The collector is not answering, so this page may be out of date.";

// A field that has kept the focus for longer has been left, and must not hold the page back.
const LEFT_AFTER_MS = 60000;
let lastUsed = Date.now();

function inUse() {
  if (Date.now() - lastUsed > LEFT_AFTER_MS) return false;
  return document.activeElement?.matches("input, select") || !getSelection().isCollapsed;
}

// Returns the new content, or else the trouble.
async function load() {
  try {
    // Not location.href, since fetch refuses an address that has a password in it.
    const response = await fetch(location.origin + location.pathname + location.search, {
      // Spares a refused token the browser's password dialog, which would hide the reason.
      headers: { "X-Apufleet-Refresh": "1" },
      signal: AbortSignal.timeout(30000),
    });
    const text = await response.text();
    if (response.headers.has("X-Apufleet-Refused")) {
      return { trouble: `This page is out of date: ${text.trim()}. Reload it to sign in again.` };
    }
    const fresh = new DOMParser().parseFromString(text, "text/html").querySelector("main");
    if (fresh && response.status < 500) return { fresh };
  } catch {
    // The notice says so.
  }
  return { trouble: NO_ANSWER };
}

function show(fresh) {
  const old = document.querySelector("main");
  const open = new Set([...old.querySelectorAll("details[open]")].map((each) => each.id));
  const scrolled = [...old.querySelectorAll(".scroll")].map((each) => each.scrollLeft);
  const fields = "input, select";
  const chosen = new Map([...old.querySelectorAll(fields)].map((each) => [each.name, each.value]));
  const focusable = "a, button, summary, input, select";
  const focused = [...old.querySelectorAll(focusable)].indexOf(document.activeElement);
  for (const each of fresh.querySelectorAll("details")) each.open = open.has(each.id);
  old.replaceWith(fresh);
  for (const each of fresh.querySelectorAll(fields)) each.value = chosen.get(each.name) ?? each.value;
  fresh.querySelectorAll(".scroll").forEach((each, at) => (each.scrollLeft = scrolled[at] ?? 0));
  fresh.querySelectorAll(focusable)[focused]?.focus({ preventScroll: true });
}

async function refresh() {
  if (document.hidden) return;
  const { fresh, trouble = "" } = await load();
  const notice = document.getElementById("cut-off");
  notice.hidden = !trouble;
  notice.textContent = trouble;
  if (fresh && !inUse()) show(fresh);
}

function later() {
  setTimeout(() => refresh().finally(later), document.body.dataset.refresh * 1000);
}

for (const kind of ["focusin", "keydown", "pointerdown", "pointermove"]) {
  document.addEventListener(kind, () => (lastUsed = Date.now()));
}
document.addEventListener("visibilitychange", refresh);
later();
