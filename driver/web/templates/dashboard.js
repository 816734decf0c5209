// Keeps a page live by fetching it again and swapping the parts marked data-live.
// Only the server makes markup: whatever is set here is set as text.

const EVERY_MS = 2000;
const PATIENCE_MS = 30000;
const REFUSAL_MS = 20000;
const byId = (id) => document.getElementById(id);
const parts = (page) => [...page.querySelectorAll("[data-live]")];

const served = new Map(parts(document).map((part) => [part.id, part.innerHTML]));
const cancelling = new Set();
let version = null;
let liveAt = new Date();
let clockAheadMs = 0;
let pointerDown = false;
let timer;
let request;
let refusalTimer;

function show(banner, text) {
  banner.textContent = text;
  banner.hidden = !text;
}

async function ask(url, options) {
  const reply = await fetch(url, options).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (reply.status >= 400) {
    const body = await reply.json().catch(() => null);
    throw new Error(body?.error?.message ?? `The server answered ${reply.status}.`);
  }
  return reply;
}

function decorate() {
  for (const time of document.querySelectorAll("time[data-at]")) {
    const seconds = Math.max((Date.now() - clockAheadMs) / 1000 - time.dataset.at, 0);
    const [size, unit] = [[86400, "days"], [3600, "h"], [60, "min"]].find(([each]) => seconds >= 2 * each) ?? [1, "s"];
    time.textContent = `${Math.floor(seconds / size)} ${unit} ago`;
  }
  for (const url of cancelling) {
    const button = [...document.querySelectorAll("[data-cancel]")].find((each) => each.dataset.cancel === url);
    if (button) Object.assign(button, { disabled: true, textContent: "Cancelling" });
    else cancelling.delete(url);
  }
}

function isInUse(part) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && part.contains(selection.anchorNode);
  return pointerDown || selected || (part === document.activeElement && part.tagName === "SELECT");
}

function swap(part, fresh) {
  const scrollers = () => [...part.querySelectorAll(".table, pre")];
  const opened = [...part.querySelectorAll("details[open]")].map((details) => details.id);
  const scrolled = scrollers().map((box) => [box.scrollLeft, box.scrollTop]);
  const [focused, chosen] = [document.activeElement.id, part.value];
  served.set(part.id, fresh.innerHTML);
  // Charts have no height until they are decoded, and the page would jump meanwhile.
  part.style.minHeight = part.querySelector("img") ? `${part.offsetHeight}px` : "";
  part.replaceChildren(...fresh.childNodes);
  Promise.allSettled([...part.querySelectorAll("img")].map((image) => image.decode())).then(() => {
    part.style.minHeight = "";
  });
  for (const id of opened) byId(id)?.setAttribute("open", "");
  scrollers().forEach((box, at) => box.scrollTo(...(scrolled[at] ?? [0, 0])));
  if (focused) byId(focused)?.focus({ preventScroll: true });
  if ([...(part.options ?? [])].some((option) => option.value === chosen)) part.value = chosen;
}

async function refresh() {
  clearTimeout(timer);
  request?.abort();
  const own = (request = new AbortController());
  try {
    const signal = AbortSignal.any([own.signal, AbortSignal.timeout(PATIENCE_MS)]);
    const headers = version ? { "If-None-Match": version } : {};
    // Not location.href, which fetch refuses if it holds the user and password.
    const reply = await ask(location.origin + location.pathname + location.search, { headers, signal });
    clockAheadMs = Date.now() - Date.parse(reply.headers.get("Date")) - 500 || 0;
    if (reply.status === 200) {
      const fresh = parts(new DOMParser().parseFromString(await reply.text(), "text/html"));
      if (fresh.map((part) => part.id).join() !== [...served.keys()].join()) return location.reload();
      version = reply.headers.get("ETag");
      for (const part of fresh.filter((each) => each.innerHTML !== served.get(each.id))) {
        if (isInUse(byId(part.id))) version = null;
        else swap(byId(part.id), part);
      }
    }
    liveAt = new Date();
    show(byId("offline"), "");
  } catch (error) {
    if (own.signal.aborted) return;
    if (served.size) show(byId("offline"), `Not updated since ${liveAt.toLocaleTimeString()}. ${error.message}`);
  }
  decorate();
  if (!document.hidden) timer = setTimeout(refresh, EVERY_MS);
}

async function post(path, body) {
  clearTimeout(refusalTimer);
  show(byId("refusal"), "");
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  try {
    await ask(location.origin + path, options);
    return true;
  } catch (error) {
    show(byId("refusal"), error.message);
    refusalTimer = setTimeout(show, REFUSAL_MS, byId("refusal"), "");
    return false;
  } finally {
    refresh();
  }
}

document.addEventListener("click", async ({ target }) => {
  const { cancel: path, name } = target.dataset;
  if (path && confirm(`Cancel ${name}? What it has measured is kept, and it can be resumed.`)) {
    if (await post(path)) cancelling.add(path);
  }
});

byId("bench")?.addEventListener("submit", async (event) => {
  event.preventDefault();
  const { model, devices, force } = event.target.elements;
  event.submitter.disabled = true;
  await post("/api/models/bench", { model_name: model.value, devices: JSON.parse(devices.value), force: force.checked });
  event.submitter.disabled = false;
});

const search = document.querySelector("[role=search]");
search?.addEventListener("submit", (event) => event.preventDefault());
search?.addEventListener("input", ({ target }) => {
  const query = new URLSearchParams(location.search);
  query.set("q", target.value);
  query.delete("page");
  history.replaceState(null, "", `?${query}`);
  refresh();
});

for (const name of ["pointerdown", "pointerup", "pointercancel", "contextmenu"]) {
  document.addEventListener(name, (event) => {
    pointerDown = name === "pointerdown" && event.target.tagName !== "SELECT";
  });
}
document.addEventListener("visibilitychange", () => document.hidden || refresh());
decorate();
timer = setTimeout(refresh, EVERY_MS);
