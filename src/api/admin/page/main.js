// Keeps the page up to date. The domain is in the address, so that a link can name it.

import { badge, banner, statusViews, trafficViews } from "./views.js";

const PAUSE_MS = 1500;
const TIMEOUT_MS = 15000;
const ROWS = "6";

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
const chooser = /** @type {HTMLSelectElement} */ (byId("domain"));
const tokenField = /** @type {HTMLInputElement} */ (byId("token"));

class Refusal extends Error {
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
    // Text that is being copied stays put.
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
  if (!response.ok) throw new Refusal(response.status, `it answered ${response.status}`);
  return response.json();
}

/** @param {AbortSignal} signal */
async function refresh(signal) {
  const wanted = new URLSearchParams(location.hash.slice(1)).get("domain") ?? chooser.value;
  const answer = await get("status", wanted ? { domain: wanted } : {}, signal);
  const status = /** @type {import("./views.js").Status} */ (answer);
  const [domain] = status.domains;
  if (!domain) throw new Error("it has no rules");

  // Rebuilding the list would close it under the pointer.
  if (String([...chooser.options].map((option) => option.value)) !== String(status.loaded)) {
    chooser.replaceChildren(...status.loaded.map((name) => new Option(name, name)));
  }
  if (chooser.value !== domain.name) chooser.value = domain.name;
  document.title = `${domain.name} · tidegate`;
  chooser.hidden = byId("main").hidden = false;
  byId("login").hidden = true;
  show({ ...statusViews(status, domain), offline: [] });

  const top = await get("top", { domain: domain.name, limit: ROWS }, signal);
  show(trafficViews(/** @type {import("./views.js").Top} */ (top)));
}

function askForToken() {
  const wrong = sessionStorage.getItem("token") !== null;
  sessionStorage.removeItem("token");
  chooser.hidden = byId("main").hidden = true;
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
      const status = error instanceof Refusal ? error.status : 0;
      if (status === 401) return askForToken();
      if (status === 400) {
        // The domain is not loaded, or no longer.
        history.replaceState(null, "", location.pathname);
        chooser.replaceChildren();
      } else {
        const cause = error instanceof Error ? error.message : String(error);
        const offline = [banner("refused", `No news from the replica: ${cause}.`)];
        show({ health: [badge("refused", "offline")], offline });
      }
    }
    await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header cannot carry other characters, and no token has any.
  sessionStorage.setItem("token", tokenField.value.trim().replace(/[^ -~]/g, "?"));
  tokenField.value = "";
  void poll();
});
chooser.addEventListener("change", () => {
  location.hash = new URLSearchParams({ domain: chooser.value }).toString();
});
addEventListener("hashchange", () => {
  show({ summary: [], rules: [], hottest: [], refused: [], shadow: [] });
  void poll();
});
document.addEventListener("visibilitychange", () => void poll());
void poll();
