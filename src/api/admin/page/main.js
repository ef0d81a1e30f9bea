// Polls the admin API and redraws the page. The domain is in the URL's fragment, so that a link can name it.

import { badge, banner, statusViews, trafficViews } from "./views.js";

const POLL_INTERVAL_MS = 1500;
const TIMEOUT_MS = 15000;
const ROWS = "6";

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
const domainSelect = /** @type {HTMLSelectElement} */ (byId("domain"));
const tokenField = /** @type {HTMLInputElement} */ (byId("token"));

class HttpError extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @param {Record<string, (Node | string)[]>} parts */
function show(parts) {
  const selection = getSelection();
  for (const [id, children] of Object.entries(parts)) {
    // Replacing a section would clear the user's text selection in it.
    const selected = selection && !selection.isCollapsed && byId(id).contains(selection.anchorNode);
    if (!selected) byId(id).replaceChildren(...children);
  }
}

/**
 * @param {string} path
 * @param {Record<string, string>} query
 * @param {AbortSignal} signal
 * @returns {Promise<unknown>}
 */
async function get(path, query, signal) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, {
    headers: token ? { authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]),
  });
  if (!response.ok) throw new HttpError(response.status, `it answered ${response.status}`);
  return response.json();
}

/** @param {AbortSignal} signal */
async function refresh(signal) {
  const wanted = new URLSearchParams(location.hash.slice(1)).get("domain") ?? domainSelect.value;
  const answer = await get("status", wanted ? { domain: wanted } : {}, signal);
  const status = /** @type {import("./views.js").Status} */ (answer);
  const [domain] = status.domains;
  if (!domain) return showNoRules(status.reload_error);

  // Replace the options only when they change, since that closes an open dropdown.
  if (String([...domainSelect.options].map((option) => option.value)) !== String(status.loaded)) {
    domainSelect.replaceChildren(...status.loaded.map((name) => new Option(name, name)));
  }
  if (domainSelect.value !== domain.name) domainSelect.value = domain.name;
  document.title = `${domain.name} · tidegate`;
  domainSelect.hidden = byId("main").hidden = false;
  byId("login").hidden = true;
  show({ ...statusViews(status, domain), offline: [] });

  const top = await get("top", { domain: domain.name, limit: ROWS }, signal);
  show(trafficViews(/** @type {import("./views.js").Top} */ (top)));
}

/** @param {?string} cause */
function showNoRules(cause) {
  domainSelect.hidden = byId("main").hidden = byId("login").hidden = true;
  domainSelect.replaceChildren();
  const tone = cause ? "refused" : "shadow";
  const offline = [banner(tone, `This replica has no rules, so it limits nothing. ${cause ?? ""}`)];
  show({ health: [badge(tone, "no rules")], offline });
}

function askForToken() {
  const wrong = sessionStorage.getItem("token") !== null;
  sessionStorage.removeItem("token");
  domainSelect.hidden = byId("main").hidden = true;
  byId("login").hidden = false;
  show({ health: wrong ? [badge("refused", "wrong token")] : [], offline: [] });
  tokenField.focus();
}

let polling = new AbortController();

async function poll() {
  polling.abort();
  polling = new AbortController();
  const { signal } = polling;
  while (!signal.aborted && !document.hidden) {
    try {
      await refresh(signal);
    } catch (error) {
      if (signal.aborted) return;
      const status = error instanceof HttpError ? error.status : 0;
      if (status === 401) return askForToken();
      if (status === 400) {
        // The domain in the URL is not loaded, so go back to the first one.
        history.replaceState(null, "", location.pathname);
        domainSelect.replaceChildren();
      } else {
        const cause = error instanceof Error ? error.message : String(error);
        const offline = [banner("refused", `No news from the replica: ${cause}.`)];
        show({ health: [badge("refused", "offline")], offline });
      }
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // Tokens are printable ASCII. Any other character would make `fetch` throw.
  sessionStorage.setItem("token", tokenField.value.trim().replace(/[^ -~]/g, "?"));
  tokenField.value = "";
  void poll();
});
domainSelect.addEventListener("change", () => {
  location.hash = new URLSearchParams({ domain: domainSelect.value }).toString();
});
addEventListener("hashchange", () => {
  show({ summary: [], rules: [], hottest: [], refused: [], shadow: [] });
  void poll();
});
document.addEventListener("visibilitychange", () => void poll());
void poll();
